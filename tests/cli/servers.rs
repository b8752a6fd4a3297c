//! Servers as a distribution ships them: optimised, stripped and without frame pointers.

use rustix::process::Signal;

use crate::support::{Lab, Level, Server};

fn check_stacks(start: fn(&Lab) -> Option<Server>) {
    for lab in [Level::Own, Level::User].into_iter().filter_map(Lab::with_perf) {
        let Some(server) = start(&lab) else { return };
        let recorder = lab.attach(&server.process, "");
        assert!(lab.spawn(server.load(&lab)).finish().status.success());
        recorder.signal(Signal::INT);
        let profile = lab.conclude(recorder);
        assert!(profile.number("/samples/whole_pct") >= 99.0, "{profile}");
        assert!(
            profile.percent(&["main", server.event_loop]) + profile.percent(&["[kernel]"]) > 90.0,
            "{profile}"
        );
    }
}

#[test]
fn redis_has_whole_stacks() {
    check_stacks(Server::redis);
}

#[test]
fn nginx_has_whole_stacks() {
    check_stacks(Server::nginx);
}

#[test]
fn load_feeds_the_request_histogram_and_counts_errors() {
    let lab = Lab::new(Level::Own);
    let Some(server) = Server::nginx(&lab) else { return };
    for (path, share_of_errors) in [("", 0.0), ("missing", 1.0)] {
        let profile = lab.record(&format!(
            "-d 1 -c 4 --load http://127.0.0.1:{}/{path} -p {}",
            server.port,
            server.process.id()
        ));
        let requests = profile.number("/load/requests");
        assert!(
            requests > 0.0 && requests == profile.number("/latency/request/count"),
            "{}",
            profile.report["load"]
        );
        assert_eq!(profile.number("/load/errors"), requests * share_of_errors);
    }
}
