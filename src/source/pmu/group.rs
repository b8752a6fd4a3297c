//! Counts one thread. Events are in small groups, which can take turns on few counters.

use std::io;
use std::time::Duration;

use perf_event::{Counter, ReadFormat};

use super::recipe::Recipe;
use crate::model::{Stat, Tid, Usage};

/// A group that has not had a turn in this much of its thread's CPU time never will.
const PATIENCE: Duration = Duration::from_millis(200);

/// A group's totals.
#[derive(Clone, Default)]
pub struct Reading {
    pub counts: Vec<u64>,
    /// The thread's time on any CPU, and the part of it in which this group counted.
    pub enabled: Duration,
    pub running: Duration,
}

pub struct Group(Vec<Counter>);

impl Group {
    /// Starts counting `tid`, or the calling thread if that is 0.
    pub fn open(recipe: &Recipe, tid: Tid, kernel: bool) -> io::Result<Self> {
        let format = ReadFormat::GROUP | ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
        let mut members: Vec<Counter> = Vec::new();
        for code in recipe.events() {
            let mut builder = code.builder();
            builder.observe_pid(tid.0).exclude_kernel(!kernel).read_format(format);
            let member = match members.first_mut() {
                Some(leader) => builder.enabled(true).build_with_group(leader)?,
                None => builder.build()?,
            };
            members.push(member);
        }
        members.first_mut().map_or(Ok(()), Counter::enable)?;
        Ok(Self(members))
    }

    pub fn read(&mut self) -> Option<Reading> {
        let data = self.0.first_mut()?.read_group().ok()?;
        let counts = self.0.iter().map(|member| data.get(member).map_or(0, |entry| entry.value())).collect();
        Some(Reading { counts, enabled: data.time_enabled()?, running: data.time_running()? })
    }
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// Scaled up to the whole of `enabled`.
    Counted {
        usage: Box<Usage>,
        enabled: Duration,
        share: f64,
    },
    /// The time stays open, and is made up for after the next turn.
    Waiting,
    Starved,
}

/// The same figures from each kind of core.
pub struct Tally(Vec<(Recipe, Reading)>);

impl Tally {
    pub fn new(recipes: Vec<Recipe>) -> Self {
        Self(recipes.into_iter().map(|recipe| (recipe, Reading::default())).collect())
    }

    /// Every kind of core's group is enabled while the thread runs on any of them. So their counts
    /// are added as they are, and only the time in which none of them counted is made up for.
    pub fn advance(&mut self, readings: Vec<Reading>) -> Progress {
        let (mut usage, mut enabled, mut running) = (Usage::default(), Duration::ZERO, Duration::ZERO);
        for ((recipe, before), now) in self.0.iter().zip(&readings) {
            let earlier = before.counts.iter().chain(std::iter::repeat(&0));
            let counts: Vec<_> =
                now.counts.iter().zip(earlier).map(|(now, before)| now.saturating_sub(*before)).collect();
            usage += &recipe.usage(&counts);
            enabled = enabled.max(now.enabled.saturating_sub(before.enabled));
            running += now.running.saturating_sub(before.running);
        }
        if running.is_zero() {
            return if enabled > PATIENCE { Progress::Starved } else { Progress::Waiting };
        }
        self.0.iter_mut().zip(readings).for_each(|(kept, now)| kept.1 = now);
        let share = running.div_duration_f64(enabled).min(1.0);
        Progress::Counted {
            usage: Usage(usage.0.map(|count| (count as f64 / share) as u64)).into(),
            enabled,
            share,
        }
    }

    pub fn shrunk(&self) -> Option<Vec<Recipe>> {
        self.0.iter().map(|(recipe, _)| recipe.shrunk()).collect()
    }
}

pub struct ThreadCounters {
    tid: Tid,
    kernel: bool,
    topics: Vec<(Tally, Vec<Group>)>,
}

impl ThreadCounters {
    /// Each topic has a recipe for each kind of core. One that does not open is left out.
    pub fn open(topics: &[Vec<Recipe>], tid: Tid, kernel: bool) -> Self {
        let mut counters = Self { tid, kernel, topics: Vec::new() };
        topics.iter().for_each(|recipes| counters.add(recipes.clone()));
        counters
    }

    fn add(&mut self, recipes: Vec<Recipe>) {
        let groups: io::Result<_> =
            recipes.iter().map(|recipe| Group::open(recipe, self.tid, self.kernel)).collect();
        self.topics.extend(groups.ok().map(|groups| (Tally::new(recipes), groups)));
    }

    /// The counts since the last read. The share of time counted is that of the group with the least.
    pub fn read(&mut self) -> Usage {
        let (mut total, mut longest, mut least) = (Usage::default(), Duration::ZERO, 1.0_f64);
        let mut smaller = Vec::new();
        self.topics.retain_mut(|(tally, groups)| {
            match groups
                .iter_mut()
                .map(Group::read)
                .collect::<Option<_>>()
                .map(|readings| tally.advance(readings))
            {
                Some(Progress::Counted { usage, enabled, share }) => {
                    total += &usage;
                    least = least.min(share);
                    longest = if usage[Stat::Cycles] > 0 { enabled } else { longest };
                }
                // One that cannot shrink waits for whoever holds the counters to leave.
                Some(Progress::Starved) => {
                    return tally.shrunk().map(|recipes| smaller.push(recipes)).is_none();
                }
                Some(Progress::Waiting) | None => {}
            }
            true
        });
        smaller.into_iter().for_each(|recipes| self.add(recipes));
        total[Stat::Countable] = longest.as_nanos() as u64;
        total[Stat::Counted] = longest.mul_f64(least).as_nanos() as u64;
        total
    }
}
