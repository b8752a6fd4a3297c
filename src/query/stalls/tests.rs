use super::*;
use crate::model::fixture::Fixture;
use crate::model::{Flags, LabelSetId, Role, TaskId};
use crate::query::{Scope, Summary};

const LOAD: Role = Role::After(Cause::Memory);

/// Each block has the samples of its instructions.
fn stalls(blocks: impl IntoIterator<Item = Vec<(Role, u32)>>) -> Stalls {
    estimate(|run, main| {
        for block in blocks {
            run.spend_in_block(main, "work", &block);
        }
    })
}

#[test]
fn only_what_exceeds_the_blocks_level_is_a_stall() {
    let block = |load| vec![(Role::Unclear, 30), (LOAD, load), (Role::Ordinary, 5), (Role::Ordinary, 15)];
    assert_eq!(stalls([block(50)]).percent(), Figure::Estimated(40.0));
    assert_eq!(stalls([block(10)]).percent(), Figure::Estimated(0.0));
    assert_eq!(stalls([block(0), block(100)]).percent(), Figure::Estimated(45.0));
}

#[test]
fn samples_strewn_evenly_over_many_blocks_are_no_stall() {
    let lone = |at: usize| {
        Vec::from_iter(
            [LOAD, Role::Ordinary, Role::Ordinary].into_iter().zip((0..).map(|own| u32::from(own == at))),
        )
    };
    assert_eq!(stalls((0..90).map(|block| lone(block % 3))).percent(), Figure::Estimated(0.0));
    let skewed = stalls((0..100).map(|block| lone(block % 5 % 3 * usize::from(block % 5 < 3))));
    assert_eq!(skewed.percent().value().map(f64::round), Some(40.0));
}

fn estimate(record: impl FnOnce(&mut Fixture, TaskId)) -> Stalls {
    let mut run = Fixture::new();
    let main = run.thread(100, 100, "shop");
    record(&mut run, main);
    Summary::of(&Scope::whole(&run.tick().finish())).rates.estimate
}

#[test]
fn a_wait_for_a_load_is_memory_work_or_unknown_by_its_address() {
    let shares = |flags| {
        let found = estimate(|run, main| {
            run.access = (flags, LabelSetId::NONE);
            run.spend_in_block(main, "work", &[(LOAD, 90), (Role::Ordinary, 10)]);
        });
        [found.percent_of(Cause::Memory), found.percent_cached(), found.percent_of(Cause::Unknown)]
            .map(f64::round)
    };
    let expected = [[80.0, 0.0, 0.0], [0.0, 80.0, 0.0], [0.0, 0.0, 80.0]];
    assert_eq!([Flags::UNCACHED, Flags::CACHED, Flags::NONE].map(shares), expected);
}

#[test]
fn a_branch_costs_its_targets_first_instructions_if_it_goes_both_ways() {
    let branch = |flags, load, targets| {
        let found = estimate(|run, main| {
            run.access = (flags, LabelSetId::NONE);
            run.spend_around_branch(main, "work", load, targets);
        });
        found.percent_of(Cause::Branch).round()
    };
    assert_eq!(branch(Flags::CACHED, 0, [50, 49]), 99.0);
    assert_eq!(branch(Flags::CACHED, 0, [99, 0]), 0.0, "it goes one way");
    assert_eq!(branch(Flags::CACHED, 0, [97, 2]), 10.0, "it nearly always does");
    assert_eq!(branch(Flags::CACHED, 29, [35, 35]), 99.0, "the load that decides it is a part");
    assert_eq!(
        branch(Flags::CACHED, 59, [12, 28]),
        0.0,
        "its targets take no longer than its own short block"
    );
    assert_eq!(branch(Flags::CACHED, 39, [30, 30]), 30.0, "they take half as long again");
    assert_eq!(branch(Flags::CACHED, 3, [2, 2]), 88.0, "its block's samples are not all at one address");
    assert_eq!(branch(Flags::UNCACHED, 29, [35, 35]), 70.0, "that load is a stall of its own");
}

#[test]
fn on_amd_the_samples_on_a_target_itself_are_not_its_misprediction() {
    let branch = |cpu: &str| {
        let found = estimate(|run, main| {
            run.recorder.meta_mut().machine.cpu = cpu.into();
            run.spend_around_branch(main, "work", 0, [50, 49]);
            for (id, frame) in run.recorder.recording().frames.clone().iter() {
                let mut site = frame.site;
                for target in site.iter_mut().flat_map(|site| &mut site.target) {
                    target.offset += 1;
                }
                run.recorder.set_site(id, site);
            }
        });
        found.percent_of(Cause::Branch).round()
    };
    assert_eq!(["AMD EPYC", "Intel Xeon"].map(branch), [0.0, 99.0]);
}

#[test]
fn causes_are_kept_apart_and_few_samples_give_no_figure() {
    let block = |scale| vec![(Role::After(Cause::Atomic), 3 * scale), (Role::Within(Cause::Spin), scale)];
    let found = stalls([block(10)]);
    assert_eq!([Cause::Atomic, Cause::Spin].map(|cause| found.percent_of(cause)), [75.0, 25.0]);
    assert_eq!(stalls([block(9)]).percent(), Figure::absent("too few samples in user mode"));
    let unread = Summary::of(&Scope::whole(&Fixture::server())).rates.stalled;
    assert_eq!(unread, Figure::absent("the instructions could not be read"));
}
