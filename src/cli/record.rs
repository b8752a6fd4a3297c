//! `stalltop record`: collection with no screen.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;

use super::options::{LoadOptions, SamplingOptions, TargetOptions, set_up};
use super::tell;
use crate::analysis::{Scope, Summary};
use crate::engine::{End, Session, Status};
use crate::formats::{Destination, report, shown, snapshot};
use crate::model::{Ability, Nanos, Recording};

/// Signals and new figures wake us. Only a failure of the session does not.
const PATIENCE: Duration = Duration::from_secs(2);
/// With an interval and the time that a save takes, `kill -9` loses less than 10 s.
const CHECKPOINT_PERIOD: Nanos = Nanos::millis(8000);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The snapshot to write [default: NAME-TIME.stall]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: LoadOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.output.as_ref().is_some_and(|path| path.as_os_str() == "-") {
        anyhow::bail!("cannot record to standard output, which a launched command shares; give -o a file");
    }
    let mut settings = args.sampling.settings(args.load.plan()?);
    let metrics = args.target.metrics();
    let target = args.target.resolve(false, &mut settings)?;
    let file = args
        .output
        .map(|path| Destination::check(&path).map(|destination| (destination, path)))
        .transpose()?;
    let mut output = Output { file, saved: Nanos::ZERO, has_failed: false };

    let interrupted = super::interruption()?;
    let (wake, woken) = mpsc::sync_channel(1);
    let wake = move || _ = wake.try_send(());
    super::attend_signals(wake.clone())?;
    let mut session = Session::start(set_up(target, settings)?, wake)?;
    let mut narrator = Narrator::default();
    while !session.is_over() && !interrupted.load(Ordering::Relaxed) {
        if woken.recv_timeout(PATIENCE).is_ok() {
            let status = session.status();
            narrator.narrate(&status);
            output.checkpoint(&status);
        }
    }
    let (recording, end) = session.finish()?;
    narrator.narrate(&session.status());

    let path = output.save(&recording).map_err(|error| {
        let rescued = snapshot::save_new(&recording).map(|path| format!("; saved {} instead", shown(&path)));
        anyhow::anyhow!("{error}{}", rescued.unwrap_or_default())
    })?;
    tell(&format!("saved {}: {}", shown(&path), report::sampling(&Scope::whole(&recording))));
    session.close();
    let Summary { requests, readings, .. } = Summary::of(&Scope::whole(&recording));
    for name in metrics.iter().filter(|name| readings.iter().all(|reading| reading.name != **name)) {
        tell(&format!("the command printed no number that the metric {name} matches"));
    }
    if let Some(requests) = requests {
        if requests.length == Nanos::ZERO && end == End::Duration {
            anyhow::bail!("the load never began, so the recording has no requests; check --load");
        }
        tell(&format!("requests {}; errors {}", report::throughput(&requests), requests.error_list()));
        requests.strain().iter().for_each(|strain| tell(&strain.message()));
    }
    Ok(if let End::Exited(status) = end { ExitCode::from(status as u8) } else { ExitCode::SUCCESS })
}

/// The snapshot that is written, again and again.
struct Output {
    /// Without `-o`, the first save chooses it.
    file: Option<(Destination, PathBuf)>,
    /// The length of the recording at the last checkpoint.
    saved: Nanos,
    has_failed: bool,
}

impl Output {
    fn save(&mut self, recording: &Recording) -> Result<PathBuf> {
        let Some((destination, path)) = &self.file else {
            let path = snapshot::save_new(recording)?;
            self.file = Destination::check(&path).ok().map(|destination| (destination, path.clone()));
            return Ok(path);
        };
        destination.write(&|out| snapshot::write(recording, out)).map(|()| path.clone())
    }

    /// A pipe or a device takes only one snapshot.
    fn checkpoint(&mut self, Status { recording, end, .. }: &Status) {
        let is_stream = self.file.as_ref().is_some_and(|file| file.0.is_stream());
        if is_stream || end.is_some() || recording.duration() < self.saved + CHECKPOINT_PERIOD {
            return;
        }
        let error = self.save(recording).err();
        error
            .iter()
            .filter(|_| !self.has_failed)
            .for_each(|error| tell(&format!("{error}; recording goes on")));
        (self.saved, self.has_failed) = (recording.duration(), error.is_some());
    }
}

/// Says each thing once, as soon as it is known.
#[derive(Default)]
struct Narrator {
    begun: bool,
    offered: bool,
    told: Vec<String>,
}

impl Narrator {
    fn narrate(&mut self, status: &Status) {
        let meta = &status.recording.meta;
        if !std::mem::replace(&mut self.begun, true) {
            if status.end.is_none() {
                let pids: Vec<String> = meta.pids.iter().map(ToString::to_string).collect();
                tell(&format!("recording {} ({}); Ctrl-C stops", meta.name, pids.join(",")));
            }
            if !meta.access.sampler.is_perf() {
                meta.access.explanations().iter().take(1).for_each(|explanation| tell(explanation));
            }
            if status.offers_ptrace && meta.access.gap(Ability::Stacks).is_some() {
                tell("--sampler ptrace would give stacks, by pausing running threads briefly");
            }
        }
        if status.offers_java_maps && !std::mem::replace(&mut self.offered, true) {
            tell("some Java methods have no names; --jit on would fetch them with jcmd");
        }
        // A count in one may change all the time.
        let gist =
            |warning: &String| warning.trim_start_matches(|letter: char| letter.is_ascii_digit()).to_owned();
        let warnings = meta.warnings();
        warnings
            .iter()
            .filter(|warning| !self.told.contains(&gist(warning)))
            .for_each(|warning| tell(warning));
        self.told = warnings.iter().map(gist).collect();
    }
}
