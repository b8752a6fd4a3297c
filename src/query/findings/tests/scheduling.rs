//! The findings about the CPUs that the target gets.

use super::*;
use crate::model::{Meta, Neighbour, Neighbours};

#[test]
fn a_shortage_of_cpus_is_attributed_to_the_cores_the_quota_or_the_neighbours() {
    check("cpu-saturated", Some("serve"), |run, threads, has_problem| {
        run.recorder.meta_mut().allowed_cpus = (0..if has_problem { 2 } else { 4 }).collect();
        run.open.cgroup.delays[Delay::Idle as usize] =
            Some(Nanos::millis(if has_problem { 10 } else { 250 }));
        for thread in threads {
            run.spend(thread, "serve", 480);
        }
    });
    for (id, quota) in [("cpu-throttled", Some(500)), ("runqueue-delay", None)] {
        check(id, None, |run, [thread, _], has_problem| {
            let lost = Nanos::millis(if has_problem { 240 } else { 10 });
            run.open.cgroup.quota = quota;
            run.open.cgroup.delays[Delay::Throttled as usize] = quota.map(|_| lost);
            add(run.spend(thread, "serve", 250), thread, &[(Stat::Queued, lost.0), (Stat::Switches, 10)]);
        });
    }
}

#[test]
fn when_others_have_the_cpus_the_targets_code_is_not_blamed() {
    for (who, stolen, is_of_all) in [
        ("other processes take 150% of a core", 0, false),
        ("the hypervisor takes 150% of a core", 375, false),
        ("interrupts, stalltop and hidden processes take 150% of a core", 0, true),
    ] {
        let message = check("cpu-saturated", None, |run, threads, has_problem| {
            run.recorder.meta_mut().allowed_cpus = vec![0, 1];
            run.recorder.meta_mut().settings.extend(is_of_all.then(|| (Meta::ALL.into(), "true".into())));
            run.open.cgroup.delays[Delay::Idle as usize] =
                Some(Nanos::millis(if has_problem { 0 } else { 300 }));
            run.open.cgroup.delays[Delay::Steal as usize] = Some(Nanos::millis(stolen));
            for thread in threads {
                let queued = Nanos::millis(if has_problem { 375 } else { 5 });
                add(
                    run.spend(thread, "serve", 125),
                    thread,
                    &[(Stat::Queued, queued.0), (Stat::Switches, 50)],
                );
            }
        });
        assert!(message.contains(who) && !message.contains("doing less"), "{message}");
    }
}

#[test]
fn the_neighbours_of_a_queued_target_are_named_instead_of_the_shortage() {
    let message = check("noisy-neighbour", None, |run, threads, has_problem| {
        run.recorder.meta_mut().allowed_cpus = vec![0, 1];
        run.open.cgroup.delays[Delay::Idle as usize] = Some(Nanos::ZERO);
        let neighbour = |pid, name: &str, millis| Neighbour {
            pid: Pid(pid),
            name: name.into(),
            cpu: Nanos::millis(millis),
        };
        let processes = vec![neighbour(9, "ffmpeg", 700), neighbour(8, "sshd", 50)];
        run.open.neighbours = Neighbours { measured: Nanos::millis(500), processes };
        for thread in threads {
            let queued = Nanos::millis(if has_problem { 375 } else { 5 });
            add(run.spend(thread, "serve", 125), thread, &[(Stat::Queued, queued.0), (Stat::Switches, 50)]);
        }
    });
    assert!(message.contains("take 150% of a core on their CPUs: ffmpeg (pid 9, 140%)."), "{message}");
}
