//! Values that another tool's file has in its command lines and thread names.

use super::*;

#[test]
fn the_command_lines_in_py_spys_stacks_are_masked() {
    for (stack, masked) in [
        (
            r#"process 1:"python a.py --token=LEAK";f (a.py:3)"#,
            r#"process 1:"python a.py --token=***";f (a.py:3)"#,
        ),
        (r#"process 1:"python a.py --at 08:00:00""#, r#"process 1:"python a.py --at ***""#),
        (
            r#"process 1:"sh run --key LEAK";process 2:"python -c k="LEAK";f(k)";f (a.py:3)"#,
            r#"process 1:"sh run --key ***";process 2:"python -c ***";f (a.py:3)"#,
        ),
        (
            "process 1:\"python -c k = \"LEAK\"\n\nLEAK = 5\nf(k)\";f (a.py:3)",
            r#"process 1:"python -c *** *** *** *** *** 5 ***";f (a.py:3)"#,
        ),
        (
            r#"process 1:"python a.py --to LEAK:";f (a.py:3)"#,
            r#"process 1:"python a.py --to ***";f (a.py:3)"#,
        ),
        ("process input;parse", "process input;parse"),
    ] {
        assert_eq!(folded(format!("z;z 1\n{stack} 30\n")), format!("{masked} 30\nz;z 1\n"));
    }
    let cut = import(b"a;b 1\nprocess 1:\"python a.py --token=LEAK").unwrap();
    assert_eq!(&*cut.meta.notices[0], "line 2 was left out, as it does not end in a count: ***");
    let cut = import(b"a;b 1\nprocess 1:\"python a.py --token=LEAK --port 80").unwrap();
    assert_eq!(&*cut.meta.notices[0], "line 2 was left out, as its command line is cut: ***");
}

#[test]
fn a_thread_name_that_holds_a_value_is_masked() {
    for (name, masked) in [
        ("w --token=LEAK", "w --token=***"),
        ("u:LEAK@h", "***"),
        ("key=LEAK", "***"),
        ("kworker/u8:2-ev", "kworker/u8:2-ev"),
        ("Web Content", "Web Content"),
    ] {
        let recording =
            import(format!("{name} 7 1.5: 3 cpu-clock:  4010 main (/bin/sh)\n").as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(recording.tasks.rows().map(|task| &*task.name)), [masked]);
    }
}
