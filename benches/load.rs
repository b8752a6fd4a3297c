//! The load generator beside wrk and h2load, on nginx. Prints the table in `docs/figures.md`.

#![allow(clippy::unwrap_used)]

#[expect(unused, reason = "the tests use the rest")]
#[path = "../tests/cli/support/mod.rs"]
mod support;

use support::web::Nginx;
use support::{Lab, Level, median, pin, text, tool};

/// Each is one run of both, of two seconds.
const ROUNDS: usize = 15;
const LEAST_RATIO: f64 = 0.85;

fn rate_of_peer(lab: &Lab, command: &str) -> f64 {
    let said = text(&lab.spawn(lab.line(command)).finish().stdout);
    let of_wrk = said.split_once("Requests/sec:").and_then(|(_, rest)| rest.split_whitespace().next());
    let of_h2load = said.split_once(" req/s").and_then(|(before, _)| before.rsplit(' ').next());
    of_wrk.or(of_h2load).unwrap_or_else(|| panic!("{command}: {said}")).parse().unwrap()
}

/// Prints a row, and returns the median ratio.
fn race(lab: &Lab, title: &str, options: &str, peer: &str, rounds: usize) -> f64 {
    let ours = || {
        let report = lab.json(&format!("load --json {options}"));
        assert_eq!(report["errors"], 0, "{report}");
        report["rps"].as_f64().unwrap()
    };
    let round = |number: usize| match number % 2 {
        0 => (ours(), rate_of_peer(lab, peer)),
        _ => {
            let theirs = rate_of_peer(lab, peer);
            (ours(), theirs)
        }
    };
    let rates = Vec::from_iter((0..rounds).map(round));
    let ratios = || rates.iter().map(|(ours, theirs)| ours / theirs);
    let [low, high] = [f64::min, f64::max].map(|pick| ratios().reduce(pick).unwrap());
    let ratio = median(ratios().collect()).unwrap();
    let theirs = median(rates.iter().map(|rates| rates.1).collect()).unwrap();
    println!("| {title} | {theirs:.0} | {ratio:.2} | {low:.2} to {high:.2} |");
    ratio
}

fn main() {
    let lab = Lab::new(Level::Own);
    let rounds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(ROUNDS);
    pin(usize::MAX);
    let nginx = Nginx::start(&lab, "access_log off; keepalive_requests 1000000000;");
    let (Some(Nginx { http1, http2, .. }), Some(_), Some(_)) = (&nginx, tool("wrk"), tool("h2load")) else {
        return;
    };
    pin(0);
    println!("| load | the peer's requests/s | median ratio | range |\n|---|---|---|---|");
    let ratios = [
        (
            "HTTP/1.1, 64 connections, beside wrk",
            format!("{http1} -c 64"),
            format!("wrk -t 1 -c 64 -d 2 {http1}"),
        ),
        (
            "HTTP/2, 64 connections, beside h2load",
            format!("{http2} -c 64 --http2"),
            format!("h2load -t 1 -c 64 -D 2 {http2}"),
        ),
        (
            "HTTP/2, 8 connections of 8 streams, beside h2load",
            format!("{http2} -c 8 --streams 8 --http2"),
            format!("h2load -t 1 -c 8 -m 8 -D 2 {http2}"),
        ),
    ]
    .map(|(title, options, peer)| race(&lab, title, &format!("{options} -d 2"), &peer, rounds));

    let many = lab.json(&format!("load --json {http1} -c 10000 -d 10"));
    let [open, requests, errors] = ["connections", "requests", "errors"].map(|key| &many[key]);
    println!(
        "\nOf 10,000 connections, {open} were open after 10 s, with {requests} requests and {errors} errors."
    );
    let paced = lab.json(&format!("load --json {http1} --rate 1000 -d 5"));
    let [latency, service] = ["latency", "service_time"].map(|key| paced[key]["p50_us"].as_f64().unwrap());
    println!(
        "At 1,000 requests a second, median latency was {latency:.0} µs and service time {service:.0} µs."
    );

    assert!(ratios.iter().all(|&ratio| ratio >= LEAST_RATIO), "a ratio is below {LEAST_RATIO}");
    assert!(*open == 10_000 && *errors == 0, "10,000 connections did not hold");
    assert!(latency - service < 100.0, "the timer shows up as latency");
}
