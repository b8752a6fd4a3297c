//! Roles of hand-assembled code.

use super::*;
use crate::model::Cause::*;
use crate::model::Look;
use crate::model::Role::{self, *};

const START: u64 = 0x1000;

fn x86(hex: &str) -> Vec<u8> {
    let digits: Vec<u8> = hex.bytes().filter(|digit| *digit != b' ').collect();
    digits.chunks(2).map(|pair| u8::from_str_radix(std::str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

fn arm(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn roles(arch: Arch, code: &[u8]) -> Vec<Role> {
    let routine = Routine::decode(arch, START, code);
    arch.disassemble(START, code).iter().map(|line| routine.site(line.address).unwrap().role).collect()
}

#[test]
fn a_sample_blames_the_instruction_before_it() {
    // A load, lea, a long nop, a spill, lock inc, div, lfence, rdtsc, nop, rep movsb, dec, jne.
    let code = x86("488b1417 488d4208 660f1f0400 4889442408 f048ff07 48f7f1 0faee8 0f31 90 f3a4 ffc9 75db");
    let expected = [
        Unclear,
        After(Memory),
        Ordinary,
        Ordinary,
        Ordinary,
        After(Atomic),
        After(Divide),
        After(Clock),
        After(Clock),
        Within(Memory),
        After(Memory),
        Unclear,
    ];
    assert_eq!(roles(Arch::X86, &code), expected);
    let routine = Routine::decode(Arch::X86, START, &code);
    let site = routine.site(START + 4).unwrap();
    assert_eq!((site.culprit_address(), site.block, site.ordinary, site.loads), (START, 0, 3, 2));
    assert_eq!(routine.site(START + 1), None);
}

#[test]
fn a_loop_that_only_looks_at_one_word_spins_and_one_that_moves_on_does_not() {
    let spinning = [Within(Spin); 3];
    // mov eax, [rdi]; test; jne. Then the same with pause.
    assert_eq!(roles(Arch::X86, &x86("8b07 85c0 75fa")), spinning);
    assert_eq!(roles(Arch::X86, &x86("f390 803f00 75f9")), spinning);
    assert_eq!(roles(Arch::Arm, &arm(&[0xb940_0001, 0x7100_003f, 0x54ff_ffc1])), spinning);
    // jmp into the middle of: pause; mov eax, [rdi]; test; jne.
    assert_eq!(roles(Arch::X86, &x86("eb02 f390 8b07 85c0 75f8"))[1..], [Within(Spin); 4]);
    // mov rdi, [rdi]; test; jne.
    assert_eq!(roles(Arch::X86, &x86("488b3f 4885ff 75f8")), [Ordinary, After(Memory), Unclear]);
}

#[test]
fn a_comparison_with_memory_is_blamed_across_the_branch_that_it_is_fused_with() {
    // add rdi, 8; cmp [rdi], rsi; jne; ret.
    let code = x86("4883c708 483937 75f7 c3");
    assert_eq!(roles(Arch::X86, &code), [After(Memory), Ordinary, After(Memory), After(Memory)]);
    assert_eq!(Routine::decode(Arch::X86, START, &code).site(START).unwrap().culprit, 4);
}

#[test]
fn arm_instructions_have_their_causes_and_their_text() {
    let cases = [
        (0xf940_0000, "ldr x0, [x0]", Some(Memory)),
        (0x9100_0421, "add x1", None),
        (0xf900_07e1, "str x1, [sp", None),
        (0xf821_0062, "ldadd", Some(Atomic)),
        (0x885f_fc01, "ldaxr", Some(Atomic)),
        (0xc8a1_7c62, "cas", Some(Atomic)),
        (0xd503_3bbf, "dmb", Some(Atomic)),
        (0x88df_fc01, "ldar", Some(Memory)),
        (0xb8bf_c001, "ldapr", Some(Memory)),
        (0x9ac2_0820, "udiv", Some(Divide)),
        (0x1e62_1820, "fdiv", Some(Divide)),
        (0x6ee1_f820, "fsqrt", Some(Divide)),
        (0xd503_3fdf, "isb", Some(Spin)),
        (0xd53b_e040, "mrs", Some(Clock)),
        (0xd53b_e000, "mrs", None),
        (0xd503_203f, "yield", Some(Spin)),
        (0xa5e0_a000, "", Some(Memory)),
        (0xb5ff_fde0, "cbnz x0, 0x1000", None),
    ];
    let code = arm(&cases.map(|case| case.0));
    let lines = Arch::Arm.disassemble(START, &code);
    for ((op, line), (word, text, cause)) in Arch::Arm.ops(START, &code).iter().zip(lines).zip(cases) {
        assert!(line.text.starts_with(text) && op.cause == cause, "{word:#x}: {line:?} {op:?}");
    }
    assert_eq!(roles(Arch::Arm, &code)[13..15], [After(Clock), After(Clock)]);
    let flows = Arch::Arm
        .ops(START, &arm(&[0x3618_00c0, 0x97ff_ffed, 0xd63f_0020, 0xd400_0001, 0x17ff_fffc, 0xd65f_03c0]));
    assert_eq!(
        flows.iter().map(|op| op.flow).collect::<Vec<_>>(),
        [
            Flow::Branch(START + 24),
            Flow::Call,
            Flow::Call,
            Flow::Call,
            Flow::Jump(Some(START)),
            Flow::Jump(None)
        ]
    );
}

#[test]
fn siphash_is_known_by_its_rotations() {
    let look = |arch, code: &[u8]| Routine::decode(arch, START, code).site(START).unwrap().look;
    // rol by 13 and 17, and rorx by 43.
    assert_eq!(look(Arch::X86, &x86("48c1c00d 48c1c011 c4e3fbf0c02b")), Look::SipHash);
    assert_eq!(look(Arch::X86, &x86("48c1c00d 48c1c011 48c1c016")), Look::Plain);
    assert_eq!(look(Arch::Arm, &arm(&[0xcac0_cc00, 0xcac0_bc00, 0x93c0_ac00])), Look::SipHash);
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_decode_to_sites_within_them(code: Vec<u8>, start: u64, is_arm: bool) {
        let arch = if is_arm { Arch::Arm } else { Arch::X86 };
        let routine = Routine::decode(arch, start, &code);
        for site in arch.disassemble(start, &code).iter().filter_map(|line| routine.site(line.address)) {
            assert!((site.culprit.max(site.block) as usize) < code.len());
        }
    }
}
