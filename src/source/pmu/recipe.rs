//! A group of events, and the arithmetic that turns their counts into figures.

use super::event::Code;
use crate::model::{StallUnit, Stat, Usage};

/// Counts to add up, each with its factor.
pub type Terms<'a> = &'a [(Code, f64)];

type Sum = (Stat, Vec<(Code, f64)>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    pub unit: StallUnit,
    /// Each is a whole and its part. The most important comes first.
    ratios: Vec<[Sum; 2]>,
}

impl Recipe {
    pub fn in_slots() -> Self {
        Self { unit: StallUnit::Slots, ratios: Vec::new() }
    }

    pub fn ratio(mut self, part: (Stat, Terms), whole: (Stat, Terms)) -> Self {
        self.ratios.push([whole, part].map(|(stat, terms)| (stat, terms.to_vec())));
        self
    }

    pub fn backend(self, part: Terms, whole: Terms) -> Self {
        self.ratio((Stat::BackendStalls, part), (Stat::BackendBase, whole))
    }

    pub fn frontend(self, part: Terms, whole: Terms) -> Self {
        self.ratio((Stat::FrontendStalls, part), (Stat::FrontendBase, whole))
    }

    pub fn total(self, part: Terms, whole: Terms) -> Self {
        self.ratio((Stat::TotalStalls, part), (Stat::TotalBase, whole))
    }

    /// The leader first.
    pub fn events(&self) -> Vec<Code> {
        let mut events = Vec::new();
        for &(code, _) in self.ratios.iter().flatten().flat_map(|sum| &sum.1) {
            events.extend((!events.contains(&code)).then_some(code));
        }
        events
    }

    /// Without the least important ratio, if there is another.
    pub fn shrunk(&self) -> Option<Self> {
        let ratios = self.ratios[..self.ratios.len().checked_sub(1)?].to_vec();
        (!ratios.is_empty()).then_some(Self { ratios, unit: self.unit })
    }

    /// Each ratio by itself, for where the first one's events do not exist.
    pub fn parts(&self) -> impl Iterator<Item = Self> {
        self.ratios.iter().map(|ratio| Self { unit: self.unit, ratios: vec![ratio.clone()] })
    }

    /// Without the ratios whose whole or part stayed at 0 in `usage`, if any is left.
    pub fn that_moved(mut self, usage: &Usage) -> Option<Self> {
        self.ratios.retain(|ratio| ratio.iter().all(|sum| usage[sum.0] > 0));
        (!self.ratios.is_empty()).then_some(self)
    }

    /// `counts` are in the order of [`Self::events`].
    pub fn usage(&self, counts: &[u64]) -> Usage {
        let (events, mut usage) = (self.events(), Usage::default());
        let count = |code| events.iter().zip(counts).find(|pair| *pair.0 == code).map_or(0, |pair| *pair.1);
        for (stat, terms) in self.ratios.iter().flatten() {
            // What a subtraction leaves is no truer than the counters in it, if those all stay at 0.
            let mut subtracted = terms.iter().filter(|term| term.1 < 0.0).peekable();
            if subtracted.peek().is_none() || subtracted.any(|term| count(term.0) > 0) {
                usage[*stat] =
                    terms.iter().map(|&(code, factor)| count(code) as f64 * factor).sum::<f64>() as u64;
            }
        }
        usage
    }
}
