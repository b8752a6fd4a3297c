//! Cuts code into basic blocks, and says for each address what a sample there is evidence of.

use std::ops::Range;

use super::{Arch, Flow, Kind, Op};
use crate::model::{Cause, Look, Role, Site};

/// A loop with `pause` that is longer than this does other work too.
const MAX_SPIN_LOOP: usize = 12;
/// Fewer instructions say nothing about the compiler.
const MIN_UNOPTIMISED: usize = 12;

const SIP_ROTATIONS: [u8; 3] = [13, 17, 21];

/// An instruction, as the [`Site`] that it would be.
struct Place {
    offset: u32,
    block: u32,
    culprit: u32,
    ordinary: u16,
    loads: u16,
    role: Role,
    look: Look,
}

pub struct Routine {
    pub start: u64,
    places: Vec<Place>,
}

/// How control reaches an instruction other than from the one before it.
#[derive(Clone, Copy, PartialEq)]
enum Entry {
    None,
    From(usize),
    Several,
}

struct Graph {
    arch: Arch,
    ops: Vec<Op>,
    /// By instruction, the one that it jumps to, and the jumps that reach it.
    targets: Vec<Option<usize>>,
    entries: Vec<Entry>,
}

impl Graph {
    fn new(arch: Arch, start: u64, code: &[u8]) -> Self {
        let mut ops = arch.ops(start, code);
        // A fence before a clock read is part of that read.
        for at in 1..ops.len() {
            if ops[at].cause == Some(Cause::Clock) && ops[at - 1].kind == Kind::Fence {
                ops[at - 1].cause = Some(Cause::Clock);
            }
        }
        let target = |op: &Op| {
            let (Flow::Branch(to) | Flow::Jump(Some(to))) = op.flow else { return None };
            ops.binary_search_by_key(&to.wrapping_sub(start), |op| op.offset.into()).ok()
        };
        let targets: Vec<_> = ops.iter().map(target).collect();
        let mut entries = vec![Entry::None; ops.len()];
        for (from, to) in targets.iter().enumerate().filter_map(|(from, to)| Some((from, (*to)?))) {
            entries[to] = if entries[to] == Entry::None { Entry::From(from) } else { Entry::Several };
        }
        Self { arch, ops, targets, entries }
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let is_head = |&at: &usize| self.entries[at] != Entry::None || self.ops[at - 1].flow != Flow::Next;
        let ends = (1..self.ops.len()).filter(is_head).chain([self.ops.len()]);
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).filter(|block| !block.is_empty())
    }

    /// The instruction that most likely ran before the first of a block.
    fn predecessor(&self, head: usize) -> Option<usize> {
        let above = head.checked_sub(1).filter(|&above| !matches!(self.ops[above].flow, Flow::Jump(_)));
        match (self.entries[head], above) {
            // A loop goes round more often than it is entered.
            (Entry::From(from), _) if from >= head => Some(from),
            (Entry::From(from), None) => Some(from),
            (Entry::None, Some(above)) if self.ops[above].flow != Flow::Call => Some(above),
            _ => None,
        }
    }

    /// Whether the instruction is a branch that retires as one with the instruction before it.
    fn is_fused(&self, at: usize) -> bool {
        self.arch == Arch::X86
            && matches!(self.ops[at].flow, Flow::Branch(_))
            && at > 0
            && matches!(self.ops[at - 1].kind, Kind::Compare | Kind::Fusible)
    }

    /// By instruction, whether it is in a short loop that pauses, or that only looks at one word.
    fn spinning(&self) -> Vec<bool> {
        let mut spinning = vec![false; self.ops.len()];
        let back =
            |(last, first): (usize, &Option<usize>)| Some((*first).filter(|&first| first <= last)?..=last);
        for body in self.targets.iter().enumerate().filter_map(back) {
            let ops = &self.ops[body.clone()];
            if ops.len() > MAX_SPIN_LOOP || ops.iter().any(|op| op.flow == Flow::Call) {
                continue;
            }
            let count = |cause| ops.iter().filter(|op| op.cause == Some(cause)).count();
            let is_idle = |op: &Op| {
                op.flow != Flow::Next || matches!(op.kind, Kind::Poll | Kind::Compare | Kind::Padding)
            };
            if count(Cause::Spin) > 0 || count(Cause::Memory) == 1 && ops.iter().all(is_idle) {
                spinning[body].fill(true);
            }
        }
        spinning
    }

    /// The role of an instruction of the block that starts at `head`, and its culprit.
    fn judge(&self, at: usize, head: usize) -> (Role, usize) {
        let own = self.ops[at];
        let before = if at == head { self.predecessor(head) } else { Some(at - 1) };
        let before = before.map(|before| before - usize::from(self.is_fused(before)));
        let waited = before.and_then(|before| Some((self.ops[before].cause?, before)));
        match (waited, own.cause) {
            (_, Some(cause)) if own.kind == Kind::Repeat => (Role::Within(cause), at),
            // Its block's level is not that of this one, and a pause is nothing but waiting.
            (Some((Cause::Spin, before)), _) => (Role::Within(Cause::Spin), before),
            (Some((cause, before)), _) => (Role::After(cause), before),
            // Arm cores may abandon the instruction that waits, and then report that one.
            (None, Some(cause)) if self.arch == Arch::Arm => (Role::After(cause), at),
            // The first of a block also takes the time that a wrong prediction costs.
            _ if at == head => (Role::Unclear, at),
            _ if self.is_fused(at) => (Role::Unclear, at - 1),
            _ => (Role::Ordinary, if self.arch == Arch::X86 { at - 1 } else { at }),
        }
    }

    fn is_unoptimised(&self) -> bool {
        let spills = self.ops.iter().filter(|op| op.kind == Kind::Spill).count();
        self.ops.len() >= MIN_UNOPTIMISED
            && spills * 3 >= self.ops.len()
            && !self.ops.iter().any(|op| op.keeps_values || op.kind == Kind::Padding)
    }
}

impl Routine {
    pub fn decode(arch: Arch, start: u64, code: &[u8]) -> Self {
        let graph = Graph::new(arch, start, code);
        let mut places = Vec::with_capacity(graph.ops.len());
        let (spinning, is_unoptimised) = (graph.spinning(), graph.is_unoptimised());
        for block in graph.blocks() {
            let judge = |at| match graph.judge(at, block.start) {
                (_, culprit) if spinning[at] => (Role::Within(Cause::Spin), culprit),
                judged => judged,
            };
            let mut roles: Vec<_> = block.clone().map(judge).collect();
            let rotates = |bits| graph.ops[block.clone()].iter().any(|op| op.kind == Kind::Rotate(bits));
            let look = match () {
                _ if SIP_ROTATIONS.into_iter().all(rotates) => Look::SipHash,
                _ if is_unoptimised => Look::Unoptimised,
                _ => Look::Plain,
            };
            let count = |roles: &[(Role, usize)], role| {
                u16::try_from(roles.iter().filter(|judged| judged.0 == role).count()).unwrap_or(u16::MAX)
            };
            // A level that is too high is better than none.
            if count(&roles, Role::Ordinary) == 0 && roles[0].0 == Role::Unclear {
                roles[0].0 = Role::Ordinary;
            }
            let [ordinary, loads] =
                [Role::Ordinary, Role::After(Cause::Memory)].map(|role| count(&roles, role));
            places.extend(block.clone().zip(roles).map(|(at, (role, culprit))| Place {
                offset: graph.ops[at].offset,
                block: graph.ops[block.start].offset,
                culprit: graph.ops[culprit].offset,
                ordinary,
                loads,
                role,
                look,
            }));
        }
        Self { start, places }
    }

    pub fn instructions(&self) -> usize {
        self.places.len()
    }

    /// Of the instruction at `address`. The last one's is given as 1.
    pub fn length_at(&self, address: u64) -> u64 {
        let offset = address.wrapping_sub(self.start);
        let next = self.places.get(self.places.partition_point(|place| u64::from(place.offset) <= offset));
        next.map_or(1, |next| u64::from(next.offset) - offset)
    }

    /// `None` unless an instruction starts at `address`.
    pub fn site(&self, address: u64) -> Option<Site> {
        let at =
            self.places.binary_search_by_key(&address.checked_sub(self.start)?, |place| place.offset.into());
        let Place { block, culprit, ordinary, loads, role, look, .. } = self.places[at.ok()?];
        Some(Site { routine: self.start, block, culprit, ordinary, loads, role, look })
    }
}
