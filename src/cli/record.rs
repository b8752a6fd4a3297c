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
use crate::model::{Ability, Nanos};

const SIGNAL_CHECK: Duration = Duration::from_millis(50);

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
    let output = args
        .output
        .map(|path| Destination::check(&path).map(|destination| (destination, path)))
        .transpose()?;
    let interrupted = super::interruption()?;
    let (wake, woken) = mpsc::sync_channel(1);
    let mut session = Session::start(set_up(target, settings)?, move || _ = wake.try_send(()))?;
    let mut narrator = Narrator::default();
    while !session.is_over() && !interrupted.load(Ordering::Relaxed) {
        if woken.recv_timeout(SIGNAL_CHECK).is_ok() {
            narrator.narrate(&session.status());
        }
    }
    let (recording, end) = session.finish()?;
    narrator.narrate(&session.status());

    let path = match output {
        None => snapshot::save_new(&recording)?,
        Some((destination, path)) => match destination.write(&|out| snapshot::write(&recording, out)) {
            Ok(()) => path,
            Err(error) => {
                let rescued =
                    snapshot::save_new(&recording).map(|path| format!("; saved {} instead", shown(&path)));
                anyhow::bail!("{error}{}", rescued.unwrap_or_default());
            }
        },
    };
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
        let warnings = meta.warnings();
        warnings.iter().filter(|warning| !self.told.contains(warning)).for_each(|warning| tell(warning));
        self.told = warnings;
    }
}
