//! Makes the flame add up to the CPU time that the kernel counted.
//!
//! Samples miss some of it: a ring overflows, a thread ends before its first sample, a hypervisor pauses the
//! machine, or perf may not look into the kernel. At the end of each interval, every thread's samples are held
//! against its CPU time, and the difference is entered as what it was.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::model::{
    Ability, Access, Delay, Entry, Flags, Id, Interval, LabelSetId, Marker, Nanos, PerfScope, Pid, Recorder,
    Sampler, SeriesId, Stat, Task, TaskId, TaskKey, Tid, Usage,
};

/// `/proc` is read a moment after the rings, so a running thread may seem to lack this much for one interval.
const READ_SKEW: Nanos = Nanos::millis(10);
/// A difference is left alone while it is under this part of the thread's CPU time, and under [`MAX_IGNORED`].
const IGNORED_PART: f64 = 0.02;
const MAX_IGNORED: Nanos = Nanos::millis(20);
/// Samples also fall in interrupts, which some kernels leave out of CPU time. Only so much of such a surplus
/// is set against later shortfalls.
const MAX_SURPLUS: Nanos = Nanos::millis(50);
/// Shared events sample brief threads by chance, so at a low rate the surplus may be this many periods instead.
const MAX_SURPLUS_PERIODS: u64 = 25;
/// A thread that used fewer sampling periods than this is brief: its last, unfinished period matters.
const BRIEF_PERIODS: u64 = 20;
/// A thread that ran for this many periods in user mode without a sample has no working events.
const SILENT_PERIODS: u64 = 30;
/// On a busy machine, it can take this much CPU time to notice that work is in step with the clock ticks.
const IN_STEP_UNNOTICED: Nanos = Nanos::millis(2000);
/// The CPU time that goes without stacks for one cause before a notice names that cause.
const WORTH_A_NOTICE: Nanos = Nanos::millis(100);

const BRIEF_THREADS: &str = "threads that ended soon after they started have much of their CPU time under [unsampled]; raise -F to see more of their stacks";
const UNSEEN_THREADS: &str = "threads or child processes ended too soon to be seen, and their CPU time is that of the thread [ended]; only perf events can follow those";
const UNSEEN_TIME: &str = "the thread [ended] has the CPU time of processes that came and went unseen, and of the last moments of others";

/// One thread's CPU time against its samples. Times are in nanoseconds.
#[derive(Default)]
struct ThreadBalance {
    /// CPU time that is not in the flame. It is negative when the samples are ahead.
    balance: i64,
    lifetime_cpu: u64,
    cpu_since_entry: u64,
    /// User time by the kernel's clock ticks since the last sample.
    silent_user_time: u64,
    /// The CPU time that the kernel's clock ticks have divided since the thread was last known to be in step with them.
    ticked_cpu: u64,
    open: OpenInterval,
}

/// The part of an [`ThreadBalance`] that starts afresh with each interval.
#[derive(Default)]
struct OpenInterval {
    sampled_user: u64,
    sampled_kernel: u64,
    /// What its lost samples would have weighed, by estimate.
    lost: u64,
    has_no_events: bool,
    /// The user and system time that the ptrace sampler has found, if the kernel's clock ticks get them wrong.
    modes: Option<(u64, u64)>,
}

/// How a thread's shortfall is entered.
#[derive(Default)]
struct Shortfall {
    /// Its samples are scaled up by this much.
    scaled: u64,
    kernel: u64,
    unsampled: u64,
}

/// What the sampler can and cannot see.
#[derive(Clone, Copy)]
struct SamplerLimits {
    sampler: Sampler,
    period: u64,
    /// perf samples user mode only, so that time without samples was spent in the kernel.
    is_user_only: bool,
    /// The events are not the threads' own, so a period goes on from one thread to the next.
    is_shared: bool,
}

impl SamplerLimits {
    fn of(access: &Access) -> Self {
        Self {
            sampler: access.sampler,
            period: Nanos::SECOND.0 / u64::from(access.frequency.max(1)),
            is_shared: access.perf_scope != PerfScope::Threads,
            is_user_only: access.sampler.is_perf() && access.gap(Ability::KernelStacks).is_some(),
        }
    }
}

impl ThreadBalance {
    fn is_brief(&self, limits: SamplerLimits) -> bool {
        self.lifetime_cpu < BRIEF_PERIODS * limits.period
    }

    /// Takes in one interval's `usage`, and corrects its user and system time where samples tell them better
    /// than the kernel's clock ticks, which miss a mode altogether when work comes in step with them.
    fn settle(&mut self, usage: &mut Usage, limits: SamplerLimits, is_over: bool) -> Shortfall {
        let open = std::mem::take(&mut self.open);
        let sampled = open.sampled_user + open.sampled_kernel;
        self.balance += usage.cpu().cast_signed() - sampled.cast_signed();
        self.lifetime_cpu += usage.cpu();
        self.cpu_since_entry += usage.cpu();
        self.silent_user_time =
            if sampled + open.lost > 0 { 0 } else { self.silent_user_time + usage[Stat::User] };
        let has_no_events = open.has_no_events || self.silent_user_time >= SILENT_PERIODS * limits.period;

        let mut entered = Shortfall::default();
        let shortfall = self.balance.max(0).cast_unsigned();
        entered.scaled = shortfall.min(open.lost);

        let left = shortfall - entered.scaled;
        let due = match limits.sampler {
            _ if is_over || open.has_no_events => left,
            // The next sample weighs all the CPU time since the last one.
            Sampler::Ptrace => 0,
            _ if self.is_brief(limits) => {
                left.saturating_sub(READ_SKEW.0.min(usage.cpu()).max(limits.period))
            }
            _ => left.saturating_sub(READ_SKEW.0.min(usage.cpu())),
        };
        let ignored = MAX_IGNORED.0.min((self.cpu_since_entry as f64 * IGNORED_PART) as u64);
        if due > ignored {
            entered.kernel = match limits.is_user_only {
                false => 0,
                true if has_no_events => part(due, usage[Stat::System], usage[Stat::User]),
                true if is_over && self.is_brief(limits) => due.saturating_sub(limits.period),
                true => due,
            };
            entered.unsampled = due - entered.kernel;
            self.cpu_since_entry = 0;
        }
        self.balance -= (entered.scaled + entered.kernel + entered.unsampled).cast_signed();

        if limits.sampler.is_perf() && !has_no_events {
            let scaled_kernel = part(entered.scaled, open.sampled_kernel, open.sampled_user);
            usage[Stat::User] = open.sampled_user + entered.scaled - scaled_kernel;
            usage[Stat::System] = open.sampled_kernel + scaled_kernel + entered.kernel;
        } else if let Some((user, system)) = open.modes {
            usage[Stat::User] = user;
            usage[Stat::System] = system;
        }
        entered
    }
}

/// The part of `total` that falls to `mine`, when it is divided between `mine` and `others`.
fn part(total: u64, mine: u64, others: u64) -> u64 {
    let whole = u128::from(mine) + u128::from(others);
    (u128::from(total) * u128::from(mine)).checked_div(whole).unwrap_or(0) as u64
}

#[derive(Default)]
pub struct Reconciler {
    threads: FxHashMap<TaskId, ThreadBalance>,
    /// What lost samples of other events than CPU time would have weighed, in the open interval.
    lost_counts: FxHashMap<(TaskId, SeriesId), u64>,
    /// The balance of all threads together. The kernel can hand one thread's unfinished period to another, so
    /// the threads that fall short do not always fall short in sum.
    balance: i64,
    /// The CPU time of the whole target, and the part of it that has been given to threads.
    total_cpu: Nanos,
    attributed_cpu: Nanos,
    /// The thread that stands for those which ended unseen.
    ended_task: Option<TaskId>,
    unseen_cpu: Nanos,
    brief_unsampled: Nanos,
}

impl Reconciler {
    fn open(&mut self, task: TaskId) -> &mut OpenInterval {
        &mut self.threads.entry(task).or_default().open
    }

    pub fn sampled(&mut self, task: TaskId, time: Nanos, in_kernel: bool) {
        let open = self.open(task);
        if in_kernel {
            open.sampled_kernel += time.0;
        } else {
            open.sampled_user += time.0;
        }
    }

    pub fn lost_time(&mut self, task: TaskId, time: Nanos) {
        self.open(task).lost += time.0;
    }

    pub fn lost_count(&mut self, task: TaskId, series: SeriesId, count: u64) {
        *self.lost_counts.entry((task, series)).or_default() += count;
    }

    pub fn has_no_events(&mut self, task: TaskId) {
        self.open(task).has_no_events = true;
    }

    pub fn replace_ticks(&mut self, task: TaskId, user: Nanos, system: Nanos) {
        let (user_sum, system_sum) = self.open(task).modes.get_or_insert_default();
        *user_sum += user.0;
        *system_sum += system.0;
    }

    pub fn set_total_cpu(&mut self, total: Nanos) {
        self.total_cpu = self.total_cpu.max(total);
    }

    /// The last CPU time of an ended thread is inferred from its switch records, which count a hypervisor's pause
    /// as running. This takes back what the threads have beyond the total, as far as `stolen` time explains it.
    fn take_back_stolen(&mut self, recorder: &mut Recorder, stolen: Nanos) {
        let mut excess = (self.attributed_cpu - self.total_cpu).min(stolen).0;
        let inferred = recorder.usages().map(|(task, usage)| (usage[Stat::CpuInferred], task));
        for (inferred, task) in inferred.sorted().rev() {
            let taken = excess.min(inferred);
            if taken == 0 {
                break;
            }
            recorder.activity(task).usage[Stat::CpuInferred] -= taken;
            self.attributed_cpu = self.attributed_cpu - Nanos(taken);
            excess -= taken;
        }
    }

    /// Gives the CPU time that no thread accounts for to the thread `[ended]`.
    fn attribute_unseen(&mut self, recorder: &mut Recorder, end: Nanos) {
        let unseen = self.total_cpu - self.attributed_cpu;
        if unseen <= MAX_IGNORED {
            return;
        }
        let task = *self.ended_task.get_or_insert_with(|| {
            let key = TaskKey { tid: Tid(0), start: end };
            // Among several processes, it is not known whose it is.
            let only_process = recorder.recording().tasks.rows().map(|task| task.pid).all_equal_value();
            recorder.add_task(Task {
                key,
                pid: only_process.unwrap_or(Pid(0)),
                name: Task::ENDED.into(),
                end: Some(end),
                last_cpu: None,
            })
        });
        recorder.activity(task).usage[Stat::CpuInferred] += unseen.0;
        self.has_no_events(task);
        self.attributed_cpu += unseen;
    }

    /// Call this once all the samples and totals of `interval` are in the recorder.
    pub fn tick(&mut self, recorder: &mut Recorder, interval: &Interval, is_last: bool) {
        let end = interval.end;
        let steal = interval.cgroup.delays[Delay::Steal as usize].unwrap_or_default();
        let stolen = Nanos(steal.0 * u64::from(recorder.recording().meta.machine.cpus.max(1)));
        self.attributed_cpu += Nanos(recorder.usages().map(|(_, usage)| usage.cpu()).sum());
        self.take_back_stolen(recorder, stolen);
        self.attribute_unseen(recorder, end);
        let limits = SamplerLimits::of(&recorder.recording().meta.access);
        if limits.sampler == Sampler::None {
            return self.threads.clear();
        }
        for (task, _) in recorder.usages() {
            self.threads.entry(task).or_default();
        }
        let mut shortfalls = Vec::new();
        let mut lost = std::mem::take(&mut self.lost_counts);
        self.threads.retain(|&task, thread| {
            let has_ended = recorder.recording().tasks[task].end.is_some();
            let mut usage = recorder.usage(task);
            let balance = thread.balance;
            if thread.open.modes.is_none() {
                thread.ticked_cpu += usage.cpu();
            } else if thread.ticked_cpu > 0 {
                recorder.forget_modes(task, std::mem::take(&mut thread.ticked_cpu).min(IN_STEP_UNNOTICED.0));
            }
            let entered = thread.settle(&mut usage, limits, has_ended || is_last);
            if usage != recorder.usage(task) {
                recorder.activity(task).usage = usage;
            }
            self.balance += thread.balance - balance + entered.unsampled.cast_signed();
            if entered.scaled > 0 {
                lost.insert((task, SeriesId::PRIMARY), entered.scaled);
            }
            enter(recorder, task, Marker::Kernel, entered.kernel, end);
            if entered.unsampled > 0 {
                shortfalls.push((task, entered.unsampled, has_ended && thread.is_brief(limits)));
            }
            !has_ended
        });
        recorder.make_good(&lost, end);

        let claimed: u64 = shortfalls.iter().map(|(_, shortfall, _)| shortfall).sum();
        let granted = claimed.min(self.balance.max(0).cast_unsigned());
        let max_surplus =
            MAX_SURPLUS.0.max(if limits.is_shared { MAX_SURPLUS_PERIODS * limits.period } else { 0 });
        self.balance = (self.balance - granted.cast_signed()).max(-max_surplus.cast_signed());
        for (task, shortfall, was_brief) in shortfalls {
            let weight = part(granted, shortfall, claimed - shortfall);
            enter(recorder, task, Marker::Unsampled, weight, end);
            if Some(task) == self.ended_task {
                self.unseen_cpu += Nanos(weight);
            } else if was_brief && !limits.is_shared {
                self.brief_unsampled += Nanos(weight);
            }
        }
    }

    /// Why a good part of the CPU time has no stacks, if it has none.
    pub fn notice(&self, sampler: Sampler) -> Option<&'static str> {
        let matters = |time: Nanos| time > WORTH_A_NOTICE && time.0 > self.attributed_cpu.0 / 10;
        match sampler.is_perf() {
            true if matters(self.brief_unsampled) => Some(BRIEF_THREADS),
            true if matters(self.unseen_cpu) => Some(UNSEEN_TIME),
            false if matters(self.unseen_cpu) => Some(UNSEEN_THREADS),
            _ => None,
        }
    }

    pub fn renumber(&mut self, tasks: &[TaskId]) {
        self.threads = self.threads.drain().map(|(task, account)| (tasks[task.index()], account)).collect();
        self.ended_task = self.ended_task.map(|task| tasks[task.index()]);
    }
}

/// Enters CPU time that has no stack but `marker`.
fn enter(recorder: &mut Recorder, task: TaskId, marker: Marker, weight: u64, time: Nanos) {
    if weight > 0 {
        let stack = recorder.marker_stack(marker);
        let entry = Entry { task, stack, flags: Flags::NONE, labels: LabelSetId::NONE, count: 0, weight };
        recorder.log(time, SeriesId::PRIMARY, entry);
    }
}

#[cfg(test)]
mod tests;
