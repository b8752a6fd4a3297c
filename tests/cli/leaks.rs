//! Memory and goroutines that pile up.

use crate::support::{Lab, Level, Terminal, needs_ptrace_attach, text, tool};

#[test]
fn the_unfreed_flame_has_exactly_the_blocks_that_are_still_held() {
    let Some(lab) = Lab::with_tracing() else { return };
    lab.build("holders", &[]);
    let profile = lab.record("--alloc --max-overhead 100 -- ./holders leaking");
    let functions = profile.report["unfreed"]["functions"].as_array().unwrap_or_else(|| panic!("{profile}"));
    let bytes = |name: &str| {
        functions.iter().find(|it| it["name"] == name).map_or(0, |it| it["bytes"].as_u64().unwrap())
    };
    let found = ["leak_by_malloc", "leak_by_calloc", "leak_by_realloc", "use_and_free"].map(bytes);
    assert_eq!(found, [50 * 4096, 50 * 1000, 50 * 300, 0], "{functions:?}");
    assert!(lab.output("export out.stall --mode unfreed --format folded -o -").contains("leak_by_malloc"));
}

#[test]
fn without_alloc_the_unfreed_flame_says_what_it_takes() {
    let lab = Lab::new(Level::Own);
    lab.build("holders", &[]);
    lab.record("-- ./holders leaking");
    let output = lab.run("report out.stall --mode unfreed");
    assert!(text(&output.stderr).contains("record again with --alloc"), "{output:?}");
}

#[test]
fn growing_memory_is_on_the_overview_at_every_level() {
    let runs = [Level::Own, Level::Locked].map(|level| {
        let lab = Lab::new(level);
        lab.build("holders", &[]);
        let target = lab.start("holders growing");
        let terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
        (lab, target, terminal)
    });
    for (lab, _target, mut terminal) in runs {
        terminal.shows(&["memory ", "MiB/s", "has grown steadily"]);
        assert!(terminal.save(&lab).number("/processes/0/rss_growth_bytes_per_s") > 0.0);
    }
}

#[test]
fn goroutines_have_their_stacks_their_mutex_and_their_leak_with_and_without_symbols() {
    let Some(go) = tool("go").filter(|_| needs_ptrace_attach(Level::Own)) else { return };
    for (flags, mutex) in [("", "main.inventory"), ("-buildmode=pie -ldflags='-s -w'", "0x")] {
        let lab = Lab::new(Level::Own);
        let build =
            format!("CGO_ENABLED=0 {} build {flags} -o goroutines $SOURCES/goroutines/main.go", go.display());
        lab.build_once("goroutines", &build);
        let target = lab.start("goroutines");
        let mut terminal = Terminal::open(&lab, &format!("-p {}", target.id()));
        terminal.resize(160, 48).shows(&[
            "Goroutines pile up",
            "main.watch",
            &format!("wait for the lock {mutex}"),
        ]);
        let profile = terminal.save(&lab);
        assert!(profile.findings().contains(&("lock-contention", "main.update")), "{:?}", profile.findings());
        let folded =
            lab.output(&format!("export {} --mode goroutines --format folded -o -", lab.snapshots()[0]));
        let has = |function, end| folded.lines().any(|line| line.contains(function) && line.contains(end));
        assert!(
            has(";main.update;", ";[sync.Mutex.Lock] 3") && has(";main.watch;", ";[chan receive] "),
            "{folded}"
        );
    }
}
