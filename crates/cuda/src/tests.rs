use emelex_plan::conformance::{self, LIMITS, Outcome};

use emelex_plan::format::random_matrix;
use emelex_plan::{
    Activation, Attention, Cache, Entry, Error, Feed, Float, Format, Gating, Linear, Op,
    PlanBuilder, Want,
};

use super::*;
use crate::driver::Compiler;

const AMPERE: Hardware = Hardware {
    architecture: 80,
    multiprocessors: 84,
    shared_bytes: 99 << 10,
    is_hopper: false,
    has_blas: true,
};
const HOPPER: Hardware = Hardware {
    architecture: 90,
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    is_hopper: true,
    has_blas: true,
};

fn cache() -> Option<PathBuf> {
    std::env::var_os("EMELEX_TEST_KERNEL_CACHE").map(PathBuf::from)
}

#[test]
fn the_conformance_table_reaches_every_kernel() {
    let kernels = kernels_of(&conformance::plans().unwrap(), &LIMITS, HOPPER).unwrap();
    for file in kernel::FILES {
        assert!(kernels.iter().any(|kernel| kernel.file() == *file), "{file}");
    }
}

#[test]
#[ignore = "needs NVRTC; .ci/cuda runs it"]
fn every_kernel_compiles_for_ampere_and_hopper() {
    let compiler = Compiler::new(cache()).unwrap();
    for hardware in [HOPPER, AMPERE] {
        let kernels = kernels_of(&conformance::plans().unwrap(), &LIMITS, hardware).unwrap();
        threads::try_each(&kernels, |kernel| compiler.binary(kernel, &hardware).map(drop))
            .unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn launches_fit_the_card_whatever_the_shape() {
    let mut random = fastrand::Rng::with_seed(5);
    let limits = Limits { step_tokens: 512, step_outputs: 512, context: 512, paranoid: false };
    for format in Format::examples().repeat(8) {
        let (cols, rows) =
            (256 << random.usize(..8), random.usize(1..40_000) >> random.usize(..8) | 1);
        let mut builder = PlanBuilder::default();
        let matrix = |rows| random_matrix(rows, cols, format, 0, 1.0).unwrap();
        let input = builder.push(Op::Embed { table: matrix(9) }).unwrap();
        let [gate, up] = [(); 2].map(|()| {
            builder
                .push(Op::Linear { input, linear: Linear { weight: matrix(rows), bias: None } })
                .unwrap()
        });
        if random.bool() {
            builder
                .push(Op::Gated { gate, up, function: Gating::Plain(Activation::Silu) })
                .unwrap();
        }
        let plan = builder.finish().unwrap();
        for hardware in [AMPERE, HOPPER] {
            let model = Model::new(&plan, &limits, hardware, &mut dry_arena());
            assert!(model.is_ok() || cols > 16_384, "{format} {rows} {cols}");
            for launch in model.iter().flat_map(Model::usual_launches) {
                let threads: usize = launch.block.iter().product();
                assert!(
                    launch.shared_bytes <= hardware.shared_bytes && (32..=1024).contains(&threads),
                    "{format} {rows} {cols}: {:?}",
                    launch.kernel.key()
                );
            }
        }
    }
}

fn assert_conforms(cuda: &Cuda) {
    cuda.prepare(&conformance::plans().unwrap(), &LIMITS).unwrap();
    let outcomes = conformance::run(cuda);
    let failures: Vec<_> =
        outcomes.iter().filter(|outcome| !outcome.passed()).map(Outcome::to_string).collect();
    assert!(failures.is_empty() && !outcomes.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs an NVIDIA card; .ci/gpu runs it"]
fn gpu_conforms() {
    assert_conforms(&Cuda::new(0, cache()).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA card; .ci/gpu runs it"]
fn gpu_conforms_as_a_small_ampere_without_cublas() {
    let mut device = Device::open(0, cache()).unwrap();
    device.hardware = Hardware {
        architecture: device.hardware.architecture,
        multiprocessors: 4,
        has_blas: false,
        ..AMPERE
    };
    assert_conforms(&Cuda { device: Arc::new(device), ordinal: 0 });
}

#[test]
#[ignore = "needs an NVIDIA card; .ci/gpu runs it"]
fn gpu_memory_runs_out_for_one_step_only() {
    let mut builder = PlanBuilder::default();
    let table = random_matrix(9, 8192, Format::Dense(Float::F32), 0, 1.0).unwrap();
    let query = builder.push(Op::Embed { table }).unwrap();
    for _ in 0..512 {
        let cache = builder.cache(Cache { heads: 64, head_dim: 128, window: None });
        builder
            .push(Op::Attention(Attention {
                query,
                append: Some((query, query)),
                cache,
                scale: 0.1,
                sinks: None,
            }))
            .unwrap();
    }
    let limits = Limits { paranoid: false, ..LIMITS };
    let mut program =
        Cuda::new(0, cache()).unwrap().compile(&builder.finish().unwrap(), &limits).unwrap();
    let step = |program: &mut dyn Program, state| {
        program.submit(&[Entry {
            state,
            feed: Feed::Tokens(&[3]),
            want: Want::Logits { rows: 1 },
            tentative: false,
        }])?;
        program.collect()
    };
    // Each sequence's first page takes a gigabyte.
    let states: Vec<_> = (0..1000).map(|_| program.create().unwrap()).collect();
    let first = step(program.as_mut(), states[0]).unwrap();
    let (refused, error) = states[1..]
        .iter()
        .find_map(|&state| Some((state, step(program.as_mut(), state).err()?)))
        .unwrap();
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
    program.release(states[1]);
    assert_eq!(step(program.as_mut(), refused).unwrap(), first);
}
