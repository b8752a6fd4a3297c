//! Names frames on a thread of its own, because a symbol table can take seconds to read.

use std::cell::LazyCell;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use crate::code::{Binary, KernelSymbols, Symbol};
use crate::model::{Function, Location, Recorder};

/// Where a frame's name is to be found.
pub enum Source<'a> {
    Kernel,
    File(&'a Arc<Binary>),
    None,
}

/// A frame, and its binary unless it is the kernel's.
type Question = (Location, u64, Option<Arc<Binary>>);

/// Each distinct frame is asked about once, so the queues are no longer than the frame table.
pub struct Namer {
    unsent: Vec<Question>,
    questions: Sender<Vec<Question>>,
    answers: Receiver<Vec<(Location, Symbol)>>,
    unanswered: usize,
}

impl Namer {
    pub fn start() -> std::io::Result<Self> {
        let (questions, asked) = channel::<Vec<Question>>();
        let (reply, answers) = channel();
        std::thread::Builder::new().name("names".into()).spawn(move || {
            let kernel = LazyCell::new(KernelSymbols::read);
            let answer = |(location, address, binary): Question| match binary {
                Some(binary) => (location, binary.symbol(address)),
                None => (location, kernel.name(address).map_or(Symbol::Unnamed(None), Symbol::Named)),
            };
            for batch in asked {
                if reply.send(batch.into_iter().map(answer).collect()).is_err() {
                    break;
                }
            }
        })?;
        Ok(Self { unsent: Vec::new(), questions, answers, unanswered: 0 })
    }

    /// Starts reading the kernel's symbols, so that they are ready for the first screen.
    pub fn prepare_kernel(&mut self) {
        self.unsent.push((Location::Marker(crate::model::Marker::Kernel), 0, None));
        self.flush();
    }

    pub fn request(&mut self, location: Location, source: Source) {
        match (location, source) {
            (Location::Native { address, .. }, Source::Kernel) => self.unsent.push((location, address, None)),
            (Location::Native { address, .. }, Source::File(binary)) => {
                self.unsent.push((location, address, Some(binary.clone())));
            }
            _ => {}
        }
    }

    pub fn flush(&mut self) {
        if !self.unsent.is_empty() && self.questions.send(std::mem::take(&mut self.unsent)).is_ok() {
            self.unanswered += 1;
        }
    }

    /// Puts the names that are ready within `patience` into the recording.
    pub fn settle(&mut self, recorder: &mut Recorder, patience: Duration) {
        self.flush();
        let deadline = Instant::now() + patience;
        while self.unanswered > 0
            && let Ok(batch) = self.answers.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            self.unanswered -= 1;
            for (location, symbol) in batch {
                let Location::Native { module, .. } = location else { continue };
                let module = &recorder.recording().modules[module];
                let function = match symbol {
                    Symbol::Named(name) => Function::named(module, name),
                    Symbol::Unnamed(start) => Function::unnamed(module, start),
                };
                recorder.name(location, [function]);
            }
        }
    }
}
