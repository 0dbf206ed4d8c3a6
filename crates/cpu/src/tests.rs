use emelex_plan::conformance::{self, Outcome};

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
