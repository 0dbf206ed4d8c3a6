//! The recurrence as one Metal kernel.

use emelex_plan::conformance::relative_error;
use mlx_rs::error::Result;
use mlx_rs::fast::{
    MetalKernel, MetalKernelApplyOptions, MetalKernelOptions, MetalKernelOutput, TemplateArg,
};
use mlx_rs::{Array, Dtype};

use super::arrays::read;
use super::recurrence::Recurrence;

impl Recurrence {
    /// The same as [`Self::token_by_token`].
    #[expect(unsafe_code, reason = "MLX cannot check a custom kernel's bounds")]
    pub fn in_one_kernel(&self, before: &Array, inputs: &[Array]) -> Result<[Array; 2]> {
        let [heads, key_dim, value_dim] =
            [self.heads, self.key_dim, self.value_dim].map(|n| n as i32);
        let tokens = inputs[0].dim(0);
        let arrays: Vec<_> = inputs.iter().chain([before]).collect();
        let sizes = [key_dim, key_dim, value_dim, 1, 1].map(|dim| tokens * heads * dim);
        let sizes = sizes.into_iter().chain([heads * value_dim * key_dim]);
        assert!(arrays.iter().map(|array| array.size() as i32).eq(sizes));
        let kernel = MetalKernel::new(
            "emelex_recurrence",
            &["queries", "keys", "values", "decays", "strengths", "before"],
            &["outputs", "after"],
            include_str!("recurrence.metal"),
            MetalKernelOptions { ensure_row_contiguous: true, ..Default::default() },
        )?;
        let outputs = [[tokens, heads, value_dim], [heads, value_dim, key_dim]]
            .map(|shape| MetalKernelOutput { shape: shape.into(), dtype: Dtype::Float32 });
        let constants = [
            ("HEADS", TemplateArg::Int(heads)),
            ("KEY_DIM", TemplateArg::Int(key_dim)),
            ("VALUE_DIM", TemplateArg::Int(value_dim)),
            ("IS_DELTA", TemplateArg::Bool(self.is_delta)),
        ];
        let template_args = constants.map(|(name, value)| (name.into(), value)).into();
        let options = MetalKernelApplyOptions { template_args, ..Default::default() };
        let (grid, group) = ((32, value_dim, heads), (32, value_dim.min(4), 1));
        // SAFETY: the kernel stays within the sizes asserted above, and writes every output.
        let results = unsafe { kernel.apply(&arrays, &outputs, grid, group, options) }?;
        Ok([results[0].clone(), results[1].clone()])
    }

    /// Whether the kernel runs on this machine and gives the plain form's results, for this shape.
    pub fn kernel_agrees(&self) -> bool {
        let Self { heads, key_dim, value_dim, .. } = *self;
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = |shape: &[usize], least: f32, most: f32| {
            let values = (0..shape.iter().product()).map(|_| least + (most - least) * random.f32());
            let shape: Vec<_> = shape.iter().map(|&len| len as i32).collect();
            Array::from_slice(&values.collect::<Vec<_>>(), &shape)
        };
        let mut agrees = |tokens: usize| -> Result<bool> {
            let unit = (key_dim as f32).sqrt().recip();
            let inputs = [
                draw(&[tokens, heads, key_dim], -1.0, 1.0),
                draw(&[tokens, heads, key_dim], -unit, unit),
                draw(&[tokens, heads, value_dim], -1.0, 1.0),
                draw(&[tokens, heads], 0.5, 1.0),
                draw(&[tokens, heads], 0.0, 1.0),
            ];
            let before = draw(&[heads, value_dim, key_dim], -1.0, 1.0);
            let found = self.in_one_kernel(&before, &inputs)?;
            let mut pairs = found.iter().zip(self.token_by_token(&before, &inputs)?);
            pairs.try_fold(true, |all, (found, expected)| {
                Ok(all && relative_error(&read(found)?, &read(&expected)?) < 1e-4)
            })
        };
        [1, 7].into_iter().all(|tokens| agrees(tokens).unwrap_or(false))
    }
}
