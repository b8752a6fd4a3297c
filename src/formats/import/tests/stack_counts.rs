//! The stacks that bpftrace and BCC print.

use super::*;
use crate::model::Origin;

pub const BPFTRACE: &str = "\
Attaching 2 probes...
^C

@[, , swapper/0]: 2
@[nginx, 
    read+18
    main+30@shop.c:12
, 
    vfs_read+1
    entry_SYSCALL_64_after_hwframe+118
]: 25
@[
\t7f2a10 operator+(int)+0x14 (/lib/libm.so.6)
\t4010 0x4010 ([unknown])
, sh]: 75

@bytes[
    0x7f12
    main+3
]: 4096

@calls[nginx]: 12
@us: 
[1]    3 |@@@|
";

pub const BCC: &str = "\
Sampling at 49 Hertz of all threads by user + kernel stack... Hit Ctrl-C to end.
^C
    vfs_read
    entry_SYSCALL_64_after_hwframe
    --
    b'read'
    main
    -                my shop (41)
        75

    [Missed User Stack]
    -                sh (42)
        25
";

fn kernel_functions(file: &str) -> Vec<String> {
    let recording = import(file.as_bytes()).unwrap();
    let functions = recording.functions.rows().filter(|function| function.origin == Origin::Kernel);
    functions.map(|function| function.name.to_string()).collect()
}

#[test]
fn each_of_bpftraces_maps_with_stacks_is_an_event_with_all_its_counts() {
    assert_eq!(
        folded(BPFTRACE),
        "nginx;main;read;entry_SYSCALL_64_after_hwframe;vfs_read 25\nsh;[unknown+0x4010];operator+(int) 75\n\
         swapper/0;[unknown] 2\n"
    );
    assert_eq!(folded_event(BPFTRACE.as_bytes(), "bytes"), "[all];main;[unknown+0x7f12] 4096\n");
    assert_eq!(import(BPFTRACE.as_bytes()).unwrap().series.len(), 2);
    assert_eq!(kernel_functions(BPFTRACE), ["vfs_read", "entry_SYSCALL_64_after_hwframe"]);
}

#[test]
fn bccs_tools_each_name_the_process_in_their_own_way() {
    assert_eq!(
        folded(BCC),
        "my shop;main;read;entry_SYSCALL_64_after_hwframe;vfs_read 75\nsh;[Missed User Stack] 25\n"
    );
    assert_eq!(kernel_functions(BCC), ["vfs_read", "entry_SYSCALL_64_after_hwframe"]);
    let counted = "Tracing 1 functions for \"f\"...\n06:05:14\n  ffffffff817b05c1 f+0x1\n  g\n    tar [7]\n    5\n\nDetaching...\n";
    assert_eq!(folded(counted), "tar;g;f 5\n");
    let woken = "    waker:   cat 8\n    write\n    --    --\n    read\n    target:   tar 7\n        5\n";
    assert_eq!(folded(woken), "tar;read;write;waker:   cat 8 5\n");
}

#[test]
fn offcputimes_microseconds_are_time() {
    let file = "Tracing off-CPU time (us) of PID 7 by user + kernel stack...\n\n    sleep\n    -    sh (7)\n        1500\n";
    assert_eq!(folded_event(file.as_bytes(), "off-CPU"), "sh;sleep 1500000\n");
}

#[test]
fn a_stack_without_its_count_is_told_of() {
    for file in [format!("{BPFTRACE}@[\n    f+1\n"), format!("{BCC}\n    f\n")] {
        let notices = import(file.as_bytes()).unwrap().meta.notices.clone();
        assert!(notices.iter().any(|notice| notice.contains("the last stack has no count")), "{file}");
    }
}

#[test]
fn folded_stacks_may_begin_like_a_map() {
    assert_eq!(folded("@main;f 3\n@work[1];g 2\n"), "@main;f 3\n@work[1];g 2\n");
}
