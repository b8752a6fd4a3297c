//! `stalltop record`: records to a snapshot, with no screen.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};

use super::headless::HeadlessRun;
use super::options::{RecordingLoadOptions, SamplingOptions, TargetOptions};
use super::output::print_message;
use super::push::PushOptions;
use crate::formats::{Destination, report, shown, snapshot};
use crate::model::{Nanos, Recording};
use crate::query::{Scope, Summary};
use crate::session::{End, Status};

/// Together with one interval and the time that a save takes, this keeps what `kill -9` loses under 10 s.
const CHECKPOINT_PERIOD: Nanos = Nanos::millis(8000);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The snapshot to write, or - for standard output [default: NAME-TIME.stall]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: RecordingLoadOptions,
    #[command(flatten)]
    push: PushOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut settings = args.sampling.settings(args.load.plan()?);
    settings.push = args.push.settings()?;
    let metric_names = args.target.metric_names();
    let target = args.target.resolve(false, &mut settings)?;
    let file = args.output.map(OutputFile::check).transpose()?;
    let mut writer = SnapshotWriter { file, last_checkpoint: Nanos::ZERO, last_checkpoint_failed: false };

    let mut run = HeadlessRun::start(target, settings, None)?;
    while let Some(status) = run.next_status() {
        // Without a terminal, the end of an ssh connection sends no signal.
        if writer.file.as_ref().is_some_and(|file| file.destination.is_abandoned()) {
            break;
        }
        writer.checkpoint(&status);
    }
    let (recording, end) = run.finish()?;
    let path = writer.save(&recording).map_err(|error| {
        let rescued = snapshot::save_new(&recording).map(|path| format!("; saved {} instead", shown(&path)));
        anyhow!("{error}{}", rescued.unwrap_or_default())
    })?;
    print_message(&format!("saved {}: {}", shown(&path), report::sampling(&Scope::whole(&recording))));
    let exit_code = run.close(&recording);
    let Summary { requests, readings, .. } = Summary::of(&Scope::whole(&recording));
    for name in metric_names {
        if readings.iter().all(|reading| reading.name != name) {
            print_message(&format!("the command printed no number that the metric {name} matches"));
        }
    }
    if let Some(requests) = requests {
        if requests.length == Nanos::ZERO && end == End::Duration {
            bail!("the load never began, so the recording has no requests; check --load");
        }
        print_message(&format!(
            "requests {}; errors {}",
            report::throughput(&requests),
            requests.error_list()
        ));
        if let Some(warning) = requests.warning() {
            print_message(&warning.message());
        }
    }
    Ok(exit_code)
}

/// Where the snapshot goes.
struct OutputFile {
    destination: Destination,
    /// What messages call the destination.
    name: PathBuf,
}

impl OutputFile {
    /// Checks the value of `-o`.
    fn check(path: PathBuf) -> Result<Self> {
        if path.as_os_str() != "-" {
            return Ok(Self { destination: Destination::check(&path)?, name: path });
        }
        if io::stdout().is_terminal() {
            bail!("cannot record to standard output, which is a terminal; redirect it, or give -o a file");
        }
        let destination = Destination::standard_output()?;
        // A launched command must not print into the snapshot.
        rustix::stdio::dup2_stdout(io::stderr())?;
        Ok(Self { destination, name: "to standard output".into() })
    }
}

/// Writes the snapshot at each checkpoint, and at the end.
struct SnapshotWriter {
    /// Without `-o`, the first save chooses the file.
    file: Option<OutputFile>,
    /// The length of the recording at the last checkpoint.
    last_checkpoint: Nanos,
    last_checkpoint_failed: bool,
}

impl SnapshotWriter {
    /// Returns the name of the file.
    fn save(&mut self, recording: &Recording) -> Result<PathBuf> {
        if let Some(file) = &self.file {
            file.destination.write(&|out| snapshot::write(recording, out))?;
            return Ok(file.name.clone());
        }
        let path = snapshot::save_new(recording)?;
        match Destination::check(&path) {
            Ok(destination) => self.file = Some(OutputFile { destination, name: path.clone() }),
            Err(error) => log::warn!("the next save will go to a new file: {error}"),
        }
        Ok(path)
    }

    /// Saves the recording if a checkpoint is due. A pipe or a device gets none, as it can take only one snapshot.
    fn checkpoint(&mut self, Status { recording, end, .. }: &Status) {
        let is_stream = self.file.as_ref().is_some_and(|file| file.destination.is_stream());
        if is_stream || end.is_some() || recording.duration() < self.last_checkpoint + CHECKPOINT_PERIOD {
            return;
        }
        let result = self.save(recording);
        if let Err(error) = &result
            && !self.last_checkpoint_failed
        {
            print_message(&format!("{error}; recording goes on"));
        }
        self.last_checkpoint = recording.duration();
        self.last_checkpoint_failed = result.is_err();
    }
}
