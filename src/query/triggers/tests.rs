use super::*;
use crate::model::fixture::Fixture;
use crate::model::{ProcessState, ResidentSize, TaskId};
use crate::query::SpikeTracker;

/// A server whose recording is watched after each half second.
struct Watch {
    run: Fixture,
    main: TaskId,
    spikes: SpikeTracker,
    triggers: Triggers,
    /// Each snapshot so far, with the second at which it was saved.
    saved: Vec<(f64, Recording)>,
}

impl Watch {
    fn new(conditions: &[Condition]) -> Self {
        let mut run = Fixture::new();
        run.recorder.keep_only_last(Nanos::millis(60_000));
        let main = run.thread(100, 100, "shop");
        let triggers = Triggers::new(conditions, Nanos::millis(60_000), Some(vec![Pid(100)]));
        Self { run, main, spikes: SpikeTracker::default(), triggers, saved: Vec::new() }
    }

    fn tick(&mut self) {
        let recorder = &mut self.run.tick().recorder;
        let spikes = self.spikes.observe(recorder.recording());
        recorder.keep_spikes(spikes);
        let recording = recorder.recording();
        for firing in self.triggers.observe(recording) {
            self.saved.push((recording.duration().seconds(), firing.snapshot(recording, 1_000_000)));
        }
    }

    /// Spends `millis` of each half second in `stack`.
    fn work(&mut self, seconds: f64, stack: &str, millis: u32) -> &mut Self {
        for _ in 0..(seconds * 2.0) as u32 {
            self.run.spend(self.main, stack, millis);
            self.tick();
        }
        self
    }

    fn serve(&mut self, seconds: f64) -> &mut Self {
        self.work(seconds, "main;serve", 25)
    }

    fn compact(&mut self, seconds: f64) -> &mut Self {
        self.work(seconds, "main;compact", 500)
    }

    fn times(&self) -> Vec<f64> {
        self.saved.iter().map(|saved| saved.0).collect()
    }

    fn trigger(&self, index: usize) -> &Trigger {
        self.saved[index].1.meta.trigger.as_ref().unwrap()
    }
}

const DEFAULTS: [Condition; 3] = [Condition::Spike, Condition::Deadlock, Condition::Exit];

#[test]
fn a_spike_is_saved_with_the_time_before_it_and_opens_on_itself() {
    let mut watch = Watch::new(&DEFAULTS);
    watch.serve(100.0).compact(1.5).serve(10.0);
    assert_eq!(watch.times(), [104.5]);
    let snapshot = &watch.saved[0].1;
    assert_eq!((snapshot.duration(), snapshot.meta.started), (Nanos::millis(60_000), 1_000_000 - 60));
    let expected = Trigger {
        name: "spike".into(),
        time: Nanos::millis(56_500),
        moment: Some((Nanos::millis(55_500), Nanos::millis(57_000))),
        summary: "CPU rose from 5.0% to 100%. compact has 100% of the CPU time.".into(),
        finding: "".into(),
    };
    assert_eq!(*watch.trigger(0), expected);
}

#[test]
fn a_start_up_a_blip_and_a_load_that_ends_are_no_triggers() {
    let mut watch = Watch::new(&DEFAULTS);
    watch.compact(3.0).serve(100.0).compact(0.5).serve(500.0);
    assert_eq!(watch.times(), [0.0; 0]);
    let mut watch = Watch::new(&DEFAULTS);
    watch.serve(2.0).compact(1.0).serve(0.5).compact(20.0).serve(100.0);
    assert!(watch.times().iter().all(|&time| time < 15.0), "{:?}", watch.times());
}

#[test]
fn a_latency_fires_only_far_above_its_usual_maximum() {
    let mut watch = Watch::new(&DEFAULTS);
    for longest in (0..100).map(|round| [2, 3, 40][round % 3]).chain([400]).chain([2; 10]) {
        watch.run.load(100).latency.record_many(Nanos::millis(longest), 100);
        watch.tick();
    }
    assert_eq!(watch.times(), [53.5]);
    assert!(watch.trigger(0).summary.starts_with("The maximum of requests rose from 3.00 ms to 400 ms"));
}

#[test]
fn a_long_spike_is_saved_once_and_the_next_only_after_the_cool_down() {
    let mut watch = Watch::new(&DEFAULTS);
    watch
        .serve(300.0)
        .compact(100.0)
        .serve(20.0)
        .compact(1.0)
        .serve(20.0)
        .compact(1.0)
        .serve(60.0)
        .compact(1.0)
        .serve(5.0);
    assert_eq!(watch.times(), [311.0, 424.0, 506.0]);
}

#[test]
fn a_limit_fires_when_it_is_crossed_and_not_again_while_it_stays_exceeded() {
    let mut watch = Watch::new(&[Condition::Cpu(80.0)]);
    watch.serve(10.0).compact(200.0).serve(5.0).compact(10.0);
    assert_eq!(watch.times(), [15.0, 220.0]);
    assert_eq!(&*watch.trigger(0).name, "cpu>80");

    let mut watch = Watch::new(&[Condition::P99(Nanos::millis(50))]);
    for slow in [0, 0, 0, 0, 1, 0, 0, 0, 0, 20, 0, 0, 0, 0, 0, 0] {
        let latency = &mut watch.run.load(100).latency;
        latency.record_many(Nanos::millis(1), 100 - slow);
        latency.record_many(Nanos::millis(80), slow);
        watch.tick();
    }
    assert_eq!(watch.times(), [8.0]);

    let mut watch = Watch::new(&[Condition::Rss(1 << 30)]);
    for bytes in [1 << 29, 1 << 31, 1 << 31] {
        let resident = ResidentSize { bytes, anonymous_bytes: bytes };
        watch.run.recorder.activity(watch.main).process = Some(ProcessState { resident, title: None }.into());
        watch.serve(100.0);
    }
    assert_eq!(watch.times(), [103.5]);
}

#[test]
fn only_the_end_of_the_main_process_is_an_exit_and_a_restart_has_a_new_one() {
    let mut watch = Watch::new(&DEFAULTS);
    for pid in [200, 300] {
        let worker = watch.run.thread(pid + 1, pid + 1, "worker");
        for task in [worker, watch.main] {
            watch.serve(50.0);
            watch.run.recorder.task_mut(task).end = Some(watch.run.recorder.recording().duration());
        }
        watch.tick();
        watch.main = watch.run.thread(pid, pid, "shop");
        watch.serve(4.5);
    }
    assert_eq!(watch.times(), [103.5, 208.5]);
    assert!(watch.trigger(1).summary.starts_with("Process 200 has ended"));
}

#[test]
fn a_period_and_a_signal_have_no_cool_down() {
    let mut watch = Watch::new(&[Condition::Every(Nanos::millis(20_000))]);
    for _ in 0..2 {
        watch.serve(10.0);
        watch.triggers.fire(Condition::Signal, watch.run.recorder.recording(), None);
    }
    watch.serve(25.0);
    assert_eq!(watch.times(), [13.0, 20.0, 23.0, 40.0]);
    assert_eq!(
        Vec::from_iter(watch.saved.iter().map(|saved| saved.1.duration().seconds())),
        [13.0, 20.0, 23.0, 20.0]
    );
    assert_eq!((&*watch.trigger(0).name, watch.trigger(0).moment), ("signal", None));
}
