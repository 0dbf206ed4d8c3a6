//! The types and constants that the host and the kernels share. Both sides come from this file.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use emelex_plan::{Activation, Gating};

/// An address on the device, which the host never reads through.
#[repr(transparent)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub const NULL: Self = Self::new(0);

    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn offset(self, items: usize) -> Self {
        Self::new(self.0 + (items * size_of::<T>()) as u64)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.0)
    }
}

// Derived traits would ask the same of `T`.
impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Ptr<T> {}
impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}
impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
#[expect(unsafe_code, reason = "the derive cannot see through `PhantomData`")]
// SAFETY: it is a `u64`.
unsafe impl<T> Zeroable for Ptr<T> {}
#[expect(unsafe_code, reason = "the derive cannot see through `PhantomData`")]
// SAFETY: it is a `u64`.
unsafe impl<T: 'static> Pod for Ptr<T> {}

trait CType {
    fn name() -> String;
}

macro_rules! primitives {
    ($($rust:ty = $c:literal),*) => {$(impl CType for $rust {
        fn name() -> String {
            $c.into()
        }
    })*};
}
primitives!(u8 = "char", u16 = "u16", i32 = "int", u32 = "u32", u64 = "u64", f32 = "float");

impl<T: CType> CType for Ptr<T> {
    fn name() -> String {
        format!("{}*", T::name())
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn name() -> String {
        format!("Array<{}, {N}>", T::name())
    }
}

macro_rules! shared {
    (
        $($(#[$constant_doc:meta])* const $constant:ident = $value:expr;)*
        ---
        $($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*
    ) => {
        $($(#[$constant_doc])* pub const $constant: i32 = $value;)*
        $(
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            $(#[$doc])*
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

            impl CType for $name {
                fn name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        /// The same in CUDA C.
        pub fn header() -> String {
            let mut text = String::from(
                "using u16 = unsigned short;\nusing u32 = unsigned;\nusing u64 = unsigned long long;\n\
                 template <class T, int N> struct Array { T at[N]; };\n",
            );
            $(text += &format!("constexpr int {} = {};\n", stringify!($constant), $constant);)*
            $(
                let fields = [$(format!("{} {};", <$type>::name(), stringify!($field))),*].join(" ");
                let (name, size) = ($name::name(), size_of::<$name>());
                text += &format!("struct {name} {{ {fields} }};\nstatic_assert(sizeof({name}) == {size});\n");
            )*
            text
        }
    };
}

shared! {
    const PAGE = emelex_plan::lowering::PAGE as i32;
    /// The most projections of one launch.
    const SEGMENTS = 4;
    /// The logits of one [`Summary`].
    const SAMPLE_RUN = 128;
    /// The bytes of a piece of [`Ahead`].
    const AHEAD_PIECE = 2048;

    const ADD = 0;
    const GATE = 1;
    const MULTIPLY = 2;

    const SILU = 0;
    const GELU_TANH = 1;
    const RELU_SQUARED = 2;
    const SIGMOID = 3;
    const SOFTPLUS = 4;
    const SOFTCAP = 5;
    const CLAMPED = 6;
    ---
    /// Rows of `f32` or `bf16`, padded with zeros to a `stride` that is a multiple of 64.
    struct Tensor { data: Ptr<u8>, width: i32, stride: i32, is_bf16: i32, }
    struct Function { kind: i32, alpha: f32, limit: f32, }

    /// One token of a step.
    #[derive(Pod, Zeroable)]
    struct Row {
        /// Where its id is, if it is still on the device.
        sampled: Ptr<u32>,
        /// Where the recurrent state after it goes, if its span keeps that.
        state: Ptr<f32>,
        token: u32,
        position: i32,
        /// Where its sequence's page tables are listed.
        tables: i32,
        unused: i32,
    }
    /// One sequence's rows.
    #[derive(Pod, Zeroable)]
    struct Span {
        /// The recurrent state before them. Null is all zeros.
        state: Ptr<f32>,
        first_row: i32,
        count: i32,
        position: i32,
        tables: i32,
        /// The first of its tokens after which the recurrent state is kept.
        first_kept: i32,
        unused: i32,
    }
    /// One token to draw.
    #[derive(Pod, Zeroable)]
    struct Draw {
        result: Ptr<u32>,
        /// Where its sequence's next step will look for it, if anywhere.
        next: Ptr<u32>,
        seed: u64,
        position: u32,
        row: i32,
        /// The inverse of the temperature. Zero takes the highest logit.
        sharpness: f32,
        top_k: i32,
        top_p: f32,
        /// How far under the highest logit `min_p` cuts.
        min_p_gap: f32,
    }
    /// One token's use of one expert.
    struct Pick { expert: i32, weight: f32, }
    /// Sorted picks of one expert that a block multiplies together.
    struct Share { expert: i32, start: i32, count: i32, }
    struct Summary { best: u64, highest: f32, mass: f32, }

    /// One projection of a [`Product`]. With experts, each one's weights and biases follow the last's.
    struct Segment {
        weights: Ptr<u8>,
        second: Ptr<u8>,
        bias: Ptr<f32>,
        second_bias: Ptr<f32>,
        output: Tensor,
        /// What is added, or what is gated if there is no `second`.
        other: Tensor,
        function: Function,
        finish: i32,
        first_block: u32,
    }
    /// Pieces of matrices that the next product reads, each `stride` bytes after the last.
    struct Ahead { weights: Ptr<u8>, second: Ptr<u8>, pieces: u32, stride: u32, }
    struct Product {
        segments: [Segment; SEGMENTS as usize],
        input: Tensor,
        /// A single token can be normalised on the way in.
        norm_weight: Ptr<f32>,
        eps: f32,
        blocks: i32,
        rows: i32,
        /// How many consecutive rows of the output read one row of the input.
        picks_a_row: i32,
        picks: Ptr<Pick>,
        shares: Ptr<Share>,
        sorted: Ptr<i32>,
        ahead: Ahead,
    }
    struct Widen { weights: Ptr<u8>, output: Tensor, rows: i32, }
    struct Embed { table: Ptr<u8>, rows: Ptr<Row>, output: Tensor, vocabulary: u32, }
    struct Elementwise {
        left: Tensor,
        /// Ones if it is null.
        right: Tensor,
        output: Tensor,
        left_bias: Ptr<f32>,
        right_bias: Ptr<f32>,
        rows: Ptr<Row>,
        function: Function,
        operation: i32,
        /// The first column of `left`.
        start: i32,
        /// Scales a multiplication; with a `period`, by position.
        factor: f32,
        period: i32,
    }
    struct Norm { input: Tensor, output: Tensor, weight: Ptr<f32>, weight_len: i32, group: i32, eps: f32, }
    struct KeepRows { tensor: Tensor, kept: Ptr<i32>, count: i32, }
    struct Guard { tensor: Tensor, overrun: Ptr<u32>, used: i32, }

    /// Heads of `f32`, and the norm and the rotation that they go through.
    struct Heads {
        input: Tensor,
        weight: Ptr<f32>,
        frequencies: Ptr<f32>,
        weight_len: i32,
        normalize: i32,
        eps: f32,
        pairs: i32,
        magnitude: f32,
    }
    struct Rotate { heads: Heads, output: Tensor, rows: Ptr<Row>, }
    struct Attend {
        query: Heads,
        key: Heads,
        value: Heads,
        output: Tensor,
        rows: Ptr<Row>,
        spans: Ptr<Span>,
        /// The rows that attend alone. Null is all of them.
        singles: Ptr<i32>,
        /// For each sequence: where page zero of each table would be listed, then the pages.
        tables: Ptr<u64>,
        page_offset: u64,
        sinks: Ptr<f32>,
        queries: Ptr<u16>,
        partials: Ptr<f32>,
        arrivals: Ptr<u32>,
        table: i32,
        heads: i32,
        sharing: i32,
        window: i32,
        appends: i32,
        /// The runs that tiled attention cuts the keys into, and the queries of its longest span.
        splits: i32,
        most_queries: i32,
        scale: f32,
    }

    struct Convolve { input: Tensor, output: Tensor, weight: Ptr<f32>, bias: Ptr<f32>, rows: Ptr<Row>, spans: Ptr<Span>, state_offset: u64, }
    struct Recur {
        input: Tensor,
        step: Tensor,
        strength: Tensor,
        output: Tensor,
        rate: Ptr<f32>,
        step_bias: Ptr<f32>,
        skip: Ptr<f32>,
        rows: Ptr<Row>,
        spans: Ptr<Span>,
        state_offset: u64,
        query_start: i32,
        key_start: i32,
        value_start: i32,
        value_dim: i32,
        key_heads: i32,
        cycle_keys: i32,
        least_step: f32,
        most_step: f32,
    }

    struct Route {
        logits: Tensor,
        picks: Ptr<Pick>,
        choice_bias: Ptr<f32>,
        factors: Ptr<f32>,
        top_k: i32,
        softmax: i32,
        normalize: i32,
        groups: i32,
        kept_groups: i32,
    }
    struct SortPicks { picks: Ptr<Pick>, sorted: Ptr<i32>, shares: Ptr<Share>, count: i32, share_count: i32, share_size: i32, }
    struct Combine { results: Tensor, addend: Tensor, output: Tensor, picks: Ptr<Pick>, top_k: i32, }
    struct Sample { logits: Tensor, draws: Ptr<Draw>, summaries: Ptr<Summary>, runs: i32, }
}

impl Tensor {
    pub fn new(data: Ptr<u8>, width: usize, is_bf16: bool) -> Self {
        Self {
            data,
            width: width as i32,
            stride: width.next_multiple_of(64) as i32,
            is_bf16: is_bf16.into(),
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.stride as usize * if self.is_bf16 == 0 { 4 } else { 2 }
    }
}

impl From<Gating> for Function {
    fn from(gating: Gating) -> Self {
        let plain = |kind| Self { kind, ..Self::default() };
        match gating {
            Gating::Plain(Activation::Silu) => plain(SILU),
            Gating::Plain(Activation::GeluTanh) => plain(GELU_TANH),
            Gating::Plain(Activation::ReluSquared) => plain(RELU_SQUARED),
            Gating::Plain(Activation::Sigmoid) => plain(SIGMOID),
            Gating::Plain(Activation::Softplus) => plain(SOFTPLUS),
            Gating::Plain(Activation::Softcap(limit)) => Self { limit, ..plain(SOFTCAP) },
            Gating::Clamped { alpha, limit } => Self { kind: CLAMPED, alpha, limit },
        }
    }
}
