use emelex_plan::conformance::{self, Outcome};

use emelex_plan::format::random_matrix;
use emelex_plan::{Entry, Feed, Float, Format, Linear, Op, Output, PlanBuilder, Reference, Want};

use super::*;

fn assert_passed(backend: &dyn Backend, outcomes: Vec<Outcome>) {
    assert!(!outcomes.is_empty());
    let failures: Vec<_> =
        outcomes.iter().filter(|outcome| !outcome.passed()).map(Outcome::to_string).collect();
    assert!(failures.is_empty(), "{}:\n{}", backend.describe(), failures.join("\n"));
}

#[test]
fn every_instruction_set_of_this_processor_conforms() {
    for isa in Isa::available() {
        let cpu = Cpu::with_isa(isa, Some(2)).unwrap();
        assert_passed(&cpu, conformance::run(&cpu));
    }
}

#[test]
#[ignore = "needs an Arm processor with I8MM; .ci/arm emulates one"]
fn neon_conforms() {
    for isa in [Isa::NeonI8mm, Isa::Neon] {
        let cpu = Cpu::with_isa(isa, Some(2)).unwrap();
        assert_passed(&cpu, conformance::run(&cpu));
    }
}

#[test]
fn the_thread_count_changes_no_result() {
    for threads in [1, 7] {
        let cpu = Cpu::new(Some(threads)).unwrap();
        for filter in ["attention", "layers", "experts", "long rows"] {
            assert_passed(&cpu, conformance::run_matching(&cpu, filter));
        }
    }
}

#[test]
fn the_bf16_kernels_conform_with_their_instruction_emulated() {
    struct Emulated;
    impl Backend for Emulated {
        fn describe(&self) -> String {
            "emulated bf16".into()
        }
        fn available_memory(&self) -> Result<u64> {
            Ok(0)
        }
        fn resident_bytes(&self, _: &Plan, _: &Limits) -> u64 {
            0
        }
        fn compile(&self, plan: &Plan, limits: &Limits) -> Result<Box<dyn Program>> {
            Compile { threads: 2, plan, limits }.call(simd::Portable { bf16: true })
        }
    }
    assert_passed(&Emulated, conformance::run_matching(&Emulated, "bf16"));
}

#[test]
fn instruction_sets_are_named_both_ways() {
    for isa in Isa::available() {
        assert_eq!(isa.to_string().parse::<Isa>().unwrap(), isa);
    }
    assert!("sse9".parse::<Isa>().unwrap_err().to_string().contains("avx2"));
    assert!(Cpu::new(Some(0)).is_err());
}

/// One projection of rows whose every `period`-th column is a hundred times larger.
fn spiked_logits(backend: &dyn Backend, format: Format, period: usize, tokens: usize) -> Vec<f32> {
    let mut builder = PlanBuilder::default();
    let table = random_matrix(40, 512, Format::Dense(Float::F32), 1, 1.0).unwrap();
    let input = builder.push(Op::Embed { table }).unwrap();
    let weight = (0..512).map(|column| if column % period == 5 { 100.0 } else { 1.0 }).collect();
    let input =
        builder.push(Op::Norm { input, group: 512, weight: Some(weight), eps: 0.0 }).unwrap();
    let linear = Linear { weight: random_matrix(70, 512, format, 2, 0.05).unwrap(), bias: None };
    builder.push(Op::Linear { input, linear }).unwrap();
    let mut program = backend.compile(&builder.finish().unwrap(), &conformance::LIMITS).unwrap();
    let (state, ids) = (program.create().unwrap(), Vec::from_iter(0..tokens as u32));
    let want = Want::Logits { rows: tokens };
    program.submit(&[Entry { state, feed: Feed::Tokens(&ids), want, tentative: false }]).unwrap();
    let Some(Output::Logits(logits)) = program.collect().unwrap().pop() else { panic!() };
    logits
}

#[test]
fn outliers_cost_their_neighbours_no_accuracy() {
    let exact = |format: &Format| format.scheme().is_some() && *format != Format::Mxfp8;
    for format in Format::examples().into_iter().filter(exact) {
        // The last has more outliers than can be set aside.
        for (period, tokens, tolerance) in [(61, 1, 4e-3), (61, 31, 4e-3), (17, 9, 3e-2)] {
            let expected = spiked_logits(&Reference, format, period, tokens);
            for isa in Isa::available() {
                let found =
                    spiked_logits(&Cpu::with_isa(isa, Some(2)).unwrap(), format, period, tokens);
                let error = conformance::relative_error(&found, &expected);
                assert!(error < tolerance, "{format} on {isa}, {period}, {tokens}: {error}");
            }
        }
    }
}
