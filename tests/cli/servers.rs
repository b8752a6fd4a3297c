//! Servers as a distribution ships them: optimised, stripped and without frame pointers.

use rustix::process::Signal;

use crate::support::{Lab, Level, Profile, Server, tool};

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

/// One read and one small reply for each request are a server's work, and nothing to mend.
fn check_silence(lab: &Lab, profile: &Profile) {
    let of_the_load = ["load-generator-saturated"];
    let found =
        Vec::from_iter(profile.findings().into_iter().filter(|found| !of_the_load.contains(&found.0)));
    assert!(profile.number("/samples/total") > 0.0, "{profile}");
    assert_eq!(found, [], "{}", lab.output("report out.stall"));
}

#[test]
fn healthy_servers_have_no_findings() {
    for lab in [Level::Own, Level::User].into_iter().filter_map(Lab::with_perf) {
        let (Some(nginx), Some(redis)) = (Server::nginx(&lab), Server::redis(&lab)) else { return };
        let load = format!("--load http://127.0.0.1:{}/ --rate 20k", nginx.port);
        check_silence(&lab, &lab.record(&format!("-d 2 {load} -p {}", nginx.process.id())));

        let Some(benchmark) = tool("redis-benchmark") else { return };
        let recorder = lab.attach(&redis.process, "");
        let requests = format!("-h 127.0.0.1 -p {} -q -c 10 -n 50000 -t get,set", redis.port);
        assert!(lab.spawn(lab.command(benchmark, &requests)).finish().status.success());
        recorder.signal(Signal::INT);
        check_silence(&lab, &lab.conclude(recorder));
    }
}
