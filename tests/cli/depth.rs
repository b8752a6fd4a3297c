//! Stacks that are deep, or that unwinding tables do not cover.

use crate::support::{Lab, Level, Profile, needs_tools, tool};

/// Checks that both leaves were sampled, and that each of their stacks is right or says that it is cut.
#[track_caller]
fn check_no_false_root(profile: &Profile, levels: usize) {
    assert!(profile.seconds(&["leaf_of_a"]) > 0.0 && profile.seconds(&["leaf_of_b"]) > 0.0, "{profile}");
    for (stack, _) in
        profile.stacks.iter().filter(|(stack, _)| stack.contains(";leaf_of_") && !stack.contains("[cut]"))
    {
        let caller =
            if stack.contains("leaf_of_a") { ";main;caller_a;recurse;" } else { ";main;caller_b;recurse;" };
        let stack = stack.replace("[stitched];", "");
        assert!(stack.starts_with(";deep;_start;") && stack.contains(caller), "{stack}");
        assert_eq!(stack.matches(";recurse").count(), levels, "{stack}");
    }
}

fn lab() -> Option<Lab> {
    let lab = Lab::with_perf(Level::User)?;
    lab.build("deep", &[]);
    Some(lab)
}

/// Of the time in the leaves, the percentage that has its caller.
fn rooted(profile: &Profile) -> f64 {
    let time = |outer: &str| profile.seconds(&[outer, "leaf_of_a"]) + profile.seconds(&[outer, "leaf_of_b"]);
    time("main") / time("deep") * 100.0
}

#[test]
fn large_frames_and_long_recursions_are_whole_stitched_or_cut() {
    let Some(lab) = lab() else { return };
    for (levels, bytes) in [(1, 4 << 10), (1, 40 << 10), (1, 120 << 10), (500, 16), (500, 800)] {
        let profile = lab.record(&format!("-F 499 -- ./deep {levels} {bytes} 0.5 1"));
        check_no_false_root(&profile, levels);
        // How much can be stitched depends on how busy the machine is, so that is for the benchmark.
        let is_deep = levels * bytes > 64 << 10;
        assert!(rooted(&profile) > if is_deep { 0.0 } else { 70.0 }, "{levels} x {bytes}: {profile}");
        assert!(!is_deep || profile.number("/samples/stitched_pct") > 0.0, "{profile}");
    }
}

#[test]
fn stitching_never_swaps_two_callers_of_one_recursion() {
    let Some(lab) = lab() else { return };
    for turn in [0.0002, 0.003, 0.5] {
        let profile = lab.record(&format!("-- ./deep 150 1000 {turn} 1"));
        check_no_false_root(&profile, 150);
        let both = ["caller_a", "caller_b"].map(|caller| profile.seconds(&[caller, "[stitched]"]));
        assert!(turn < 0.5 || both.iter().all(|&seconds| seconds > 0.0), "{profile}");
    }
}

#[test]
fn ptrace_copies_as_much_as_a_deep_stack_needs() {
    let lab = Lab::new(Level::Locked);
    lab.build("deep", &[]);
    let profile = lab.record("-- ./deep 300 1000 0.003 1.5");
    check_no_false_root(&profile, 300);
    assert!(rooted(&profile) > 30.0 && profile.number("/samples/stitched_pct") == 0.0, "{profile}");
}

#[test]
fn a_large_frame_above_a_changing_recursion_is_whole_under_ptrace_and_stitched_under_perf() {
    let lab = Lab::new(Level::Locked);
    // A pause takes effect at a system call if that comes before the interrupt, and is then no sample of user time.
    lab.build("wide", &["-DSTEPS=1000000"]);
    for bytes in [70_000, 400_000, 3_000_000] {
        lab.record(&format!("-- ./wide {bytes}")).assert_whole(&["start_thread;wide_frame;recurse", "leaf"]);
    }
    let Some(lab) = Lab::with_perf(Level::User) else { return };
    lab.build("wide", &[]);
    for bytes in [400_000, 3_000_000] {
        let profile = lab.record(&format!("-- ./wide {bytes}"));
        let whole = profile.seconds(&["start_thread;[stitched];wide_frame;recurse", "leaf"]);
        assert!(whole > 0.0 && whole == profile.seconds(&["[stitched]", "leaf"]), "{bytes}: {profile}");
    }
}

#[test]
fn code_with_only_a_debug_frame_is_whole() {
    if !needs_tools(&["objcopy", "readelf", "strip"]) {
        return;
    }
    let split =
        "objcopy --only-keep-debug tree tree.dbg; strip tree; objcopy --add-gnu-debuglink=tree.dbg tree";
    for afterwards in ["true", "objcopy --compress-debug-sections=zlib tree", split] {
        let lab = Lab::new(Level::Own);
        lab.build("tree", &["-g -fno-asynchronous-unwind-tables -fno-unwind-tables"]);
        lab.shell(&format!("readelf -S tree | grep -q debug_frame; {afterwards}"));
        lab.record("-- ./tree 3").assert_whole(&["_start", "main;branch;right_leaf"]);
    }
}

#[test]
fn a_stripped_position_independent_go_program_is_whole() {
    let Some(go) = tool("go") else { return };
    let lab = Lab::new(Level::Own);
    lab.shell(&format!(
        "CGO_ENABLED=1 CC=cc {} build -buildmode=pie -ldflags='-s -w' -o pie $SOURCES/pie/main.go",
        go.display()
    ));
    let profile = lab.record("-- ./pie");
    let whole = profile.seconds(&["runtime.goexit;runtime.main;main.main;main.work"]);
    // Go's signal handlers run on a stack of their own, so a rare sample in one is cut.
    assert!(whole > 0.9 * profile.seconds(&["main.work"]), "{profile}");
}

#[test]
fn a_stack_that_grows_after_the_copy_was_made_smaller_is_whole_again() {
    let Some(lab) = lab() else { return };
    lab.build("tree", &[]);
    let profile = lab.record("-- sh -c './tree 15; exec ./deep 1 40000 1 2'");
    check_no_false_root(&profile, 1);
    assert!(profile.seconds(&["main;caller_b;recurse;leaf_of_b"]) > 0.5, "{profile}");
    // No sample is doubled or dropped while the events are replaced.
    assert!(
        (profile.seconds(&["tree"]) / 1.5 - 1.0).abs() < 0.1
            && (profile.seconds(&["deep"]) / 2.0 - 1.0).abs() < 0.1,
        "{profile}"
    );
}

#[test]
fn frame_pointers_are_followed_again_once_a_program_needs_them() {
    let Some(lab) = Lab::with_perf(Level::User) else { return };
    lab.build("tree", &[]);
    lab.shell("cc -O2 -c -fno-asynchronous-unwind-tables -fno-unwind-tables $SOURCES/bare.c");
    lab.build("deep", &["-fno-omit-frame-pointer -nostartfiles bare.o"]);
    let profile = lab.record("-- sh -c './tree 15; exec ./deep'");
    check_no_false_root(&profile, 100);
    assert!(profile.seconds(&["main", "[stitched]"]) > 0.0, "{profile}");
}

#[test]
fn signal_frames_and_callbacks_are_crossed_in_glibc_and_musl_static_or_not() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    let mut builds = vec!["cc"];
    if lab.needs_cc_flags("-static") {
        builds.push("cc -static");
    }
    if tool("musl-gcc").is_some() {
        builds.extend(["musl-gcc", "musl-gcc -static"]);
    }
    for build in builds {
        lab.shell(&format!("{build} -O2 -pthread $SOURCES/edges.c -o edges"));
        let profile = lab.record("-- ./edges");
        let whole =
            |frames: &[&str]| profile.seconds(frames) - profile.seconds(&[&["[cut]"], frames].concat());
        // Each of these works for 0.15 s of CPU time.
        for frames in [&["main;read_clock"][..], &["main;call_library"], &["sorter", "sort"]] {
            assert!(whole(frames) > 0.125, "{build}: {frames:?} in {profile}");
        }
        // One handler runs on the thread's stack, and the other on a stack of its own.
        let all = whole(&["main;interrupted", "handler"]);
        let stitched = whole(&["main;interrupted", "[stitched]", "handler"]);
        assert!(all - stitched > 0.125 && stitched > 0.0, "{build}: {profile}");
    }
}
