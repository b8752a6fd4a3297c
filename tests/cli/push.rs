//! Pushing profiles to a stand-in for Grafana Pyroscope.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::pyroscope::Store;
use crate::support::{Lab, Level, Terminal, text, until, until_true};

fn lab() -> Lab {
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    lab
}

#[test]
fn every_period_arrives_once_with_its_labels_after_the_store_has_failed_and_asked_for_a_pause() {
    let lab = lab();
    let store = Store::start(&["503 Unavailable", "429 Too Many Requests\r\nRetry-After: 4"]);
    let options = "--push-every 1s --push-header 'X-Scope-OrgID: hunter2' --tag region=eu --tag host=shop-1";
    let recorder =
        lab.spawn(lab.stalltop(&format!("record -o out.stall --push {} {options} -- ./tree", store.url)));
    until_true("five profiles", || store.accepted().len() >= 5);
    recorder.signal(Signal::INT);
    let said = text(&recorder.finish().stderr);
    let profile = lab.profile("out.stall");

    let pushes = store.pushes();
    let accepted = store.accepted();
    assert!(pushes[2].time - pushes[1].time >= Duration::from_secs(4), "{pushes:?}");
    assert!(pushes.iter().all(|push| push.head.contains("x-scope-orgid: hunter2\r\n")));
    assert_eq!(pushes[0].profile.as_ref().unwrap().id, accepted[0].id);
    assert_eq!(BTreeSet::from_iter(accepted.iter().map(|it| &it.id)).len(), accepted.len());
    let labels =
        [("__name__", "process_cpu"), ("host", "shop-1"), ("region", "eu"), ("service_name", "tree")];
    assert!(
        labels.iter().all(|(name, value)| accepted[0].labels[*name] == *value),
        "{:?}",
        accepted[0].labels
    );

    let pushed: f64 = accepted.iter().flat_map(|it| it.seconds.values()).sum();
    assert!((pushed - profile.number("/events/0/total") / 1e9).abs() < 1e-4, "{pushed} s for {profile}");
    assert!(accepted[2].seconds["left_leaf"] > 0.0, "{accepted:?}");
    assert!(
        said.contains("HTTP 429") && said.contains(&format!("pushed {} profiles", accepted.len())),
        "{said}"
    );
    assert!(!said.contains("dropped") && !(said + &profile.report.to_string()).contains("hunter2"));
}

#[test]
fn the_recording_goes_on_and_ends_while_a_store_has_not_answered() {
    let lab = lab();
    lab.build("nightly", &[]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    silent.set_nonblocking(true).unwrap();
    let url = format!("http://me:hunter2@{}", silent.local_addr().unwrap());
    let mut server = lab.start("nightly");
    let arguments = format!("record -o out.stall --push {url} --push-every 1s -p {}", server.id());
    let recorder = lab.spawn(lab.stalltop(&arguments));
    let _unanswered = until(|| silent.accept().map_err(|error| error.to_string()));
    server.go();
    server.works(0.5);
    recorder.signal(Signal::INT);
    let output = recorder.finish();
    let said = text(&output.stderr);
    assert!(
        output.status.success() && said.contains("pushed 0 profiles") && said.contains("and dropped"),
        "{said}"
    );
    // Had the recording waited for the request, that would have timed out first.
    assert!(!said.contains("cannot push") && !said.contains("hunter2"), "{said}");
    let profile = lab.profile("out.stall");
    assert!(profile.seconds(&["nightly_compaction"]) > 0.3, "{profile}");
}

#[test]
fn profiles_that_a_store_refuses_are_counted_and_not_sent_again() {
    let lab = lab();
    let refusing = Store::start(&["401 Unauthorized"; 100]);
    let output =
        lab.run(&format!("record -o out.stall --push {} --push-every 1s -- ./tree 25", refusing.url));
    let said = text(&output.stderr);
    let counted = format!("and dropped {}: it answered with HTTP 401", refusing.pushes().len());
    assert!(
        output.status.success() && said.contains("pushed 0 profiles") && said.contains(&counted),
        "{said}"
    );
    let ids = Vec::from_iter(refusing.pushes().into_iter().map(|push| push.profile.unwrap().id));
    assert_eq!(BTreeSet::from_iter(&ids).len(), ids.len());
}

#[test]
fn the_screen_pushes_too_and_sends_its_last_period_as_it_quits() {
    let lab = lab();
    let store = Store::start(&[]);
    let mut terminal = Terminal::open(&lab, &format!("--push {} --push-every 1m -- ./tree", store.url));
    terminal.shows(&["left_leaf"]);
    assert!(terminal.press("q").finish().success());
    terminal.shows(&["pushed 1 profile to 127.0.0.1"]);
    assert!(store.accepted()[0].seconds["left_leaf"] > 0.0);
}
