//! The threads that are alive, and what each is waiting for.

use rustc_hash::FxHashMap;

use super::waits::Waits;
use crate::model::{Id, Nanos, Pid, Recorder, Span, Stat, Switch, Task, TaskId, TaskKey, Text, Tid, Usage};

struct Thread {
    task: TaskId,
    pid: Pid,
    last_switch: Option<(Switch, Nanos)>,
    /// When it became ready to run, while it is still blocked by `last_switch`.
    woken: Option<Nanos>,
    /// CPU time since /proc was last read, by switch records and by samples. It counts only if
    /// the thread ends before the next read.
    ran: Nanos,
    sampled: Nanos,
    /// Over its whole life: its CPU time as read, and as it is in the flame.
    total: (Nanos, Nanos),
    /// Samples in user mode and in the kernel, since /proc last counted a clock tick.
    modes: [u64; 2],
}

#[derive(Default)]
pub struct Threads {
    living: FxHashMap<Tid, Thread>,
    per_process: FxHashMap<Pid, usize>,
    /// The CPU time of all threads, and how much of it ended with its thread before a sample was due.
    spent: Nanos,
    unsampled: Nanos,
}

impl Threads {
    fn thread(&mut self, recorder: &mut Recorder, pid: Pid, tid: Tid, time: Nanos) -> &mut Thread {
        self.living.entry(tid).or_insert_with(|| {
            *self.per_process.entry(pid).or_default() += 1;
            let key = TaskKey { tid, start: time };
            let task =
                recorder.add_task(Task { key, pid, name: "[unknown]".into(), end: None, last_cpu: None });
            Thread {
                task,
                pid,
                last_switch: None,
                woken: None,
                ran: Nanos::ZERO,
                sampled: Nanos::ZERO,
                total: Default::default(),
                modes: [0; 2],
            }
        })
    }

    pub fn name(&mut self, recorder: &mut Recorder, pid: Pid, tid: Tid, name: Text, time: Nanos) {
        let task = self.thread(recorder, pid, tid, time).task;
        recorder.task_mut(task).name = name;
    }

    /// A new thread has its parent's name until it takes another.
    pub fn fork(&mut self, recorder: &mut Recorder, parent: Tid, pid: Pid, tid: Tid, time: Nanos) {
        if let Some(parent) = self.living.get(&parent).filter(|_| !self.living.contains_key(&tid)) {
            let name = recorder.recording().tasks[parent.task].name.clone();
            self.name(recorder, pid, tid, name, time);
        }
    }

    /// Returns the thread's process if this was its last thread.
    pub fn exit(&mut self, recorder: &mut Recorder, tid: Tid, time: Nanos) -> Option<Pid> {
        let thread = self.living.remove(&tid)?;
        recorder.task_mut(thread.task).end = Some(time);
        let unread = match thread.last_switch {
            Some((Switch::In, since)) => thread.ran + (time - since),
            _ => thread.ran.max(thread.sampled),
        };
        self.spent += unread;
        self.unsampled += (unread + thread.total.0) - thread.total.1;
        if unread > Nanos::ZERO {
            recorder.activity(thread.task).usage[Stat::CpuInferred] += unread.0;
        }
        let left = self.per_process.get_mut(&thread.pid)?;
        *left -= 1;
        (*left == 0).then(|| self.per_process.remove_entry(&thread.pid)).flatten().map(|(pid, _)| pid)
    }

    pub fn sampled(
        &mut self,
        recorder: &mut Recorder,
        pid: Pid,
        tid: Tid,
        weight: Nanos,
        time: Nanos,
    ) -> TaskId {
        let thread = self.thread(recorder, pid, tid, time);
        thread.sampled += weight;
        thread.total.1 += weight;
        thread.task
    }

    pub fn sampled_in(&mut self, tid: Tid, in_kernel: bool) {
        self.living.get_mut(&tid).into_iter().for_each(|thread| thread.modes[usize::from(in_kernel)] += 1);
    }

    /// Divides user and system time as the samples fell. The kernel goes by its clock's ticks, which
    /// can miss a mode altogether when work comes at a steady rate.
    pub fn divide_modes(&mut self, tid: Tid, usage: &mut Usage) {
        let ticks = usage[Stat::User] + usage[Stat::System];
        let Some(thread) = self.living.get_mut(&tid).filter(|_| ticks > 0) else { return };
        let [user, kernel] = std::mem::take(&mut thread.modes);
        if let Some(system) = (ticks * kernel).checked_div(user + kernel) {
            (usage[Stat::User], usage[Stat::System]) = (ticks - system, system);
        }
    }

    pub fn find(&self, tid: Tid) -> Option<(Pid, TaskId)> {
        self.living.get(&tid).map(|thread| (thread.pid, thread.task))
    }

    pub fn blocked_since(&self, tid: Tid) -> Option<Nanos> {
        let thread = self.living.get(&tid)?;
        thread
            .last_switch
            .filter(|last| last.0 == Switch::Blocked && thread.woken.is_none())
            .map(|last| last.1)
    }

    pub fn switch(
        &mut self,
        recorder: &mut Recorder,
        waits: &mut Waits,
        tid: Tid,
        switch: Switch,
        time: Nanos,
    ) {
        let Some(thread) = self.living.get_mut(&tid) else { return };
        if matches!(switch, Switch::Woken | Switch::In) {
            waits.woke(thread.task, time);
        }
        if switch == Switch::Woken {
            let is_blocked = matches!(thread.last_switch, Some((Switch::Blocked, _)));
            return thread.woken = thread.woken.or(is_blocked.then_some(time));
        }
        let woken = thread.woken.take();
        let Some((previous, since)) = thread.last_switch.replace((switch, time)) else { return };
        let mut record =
            |span, since| recorder.activity(thread.task).timing(span).histogram.record(time - since);
        match (previous, switch) {
            (Switch::Preempted, Switch::In) => {
                record(Span::Runqueue, since);
                waits.preempted(thread.task, since..time);
            }
            (Switch::Blocked, Switch::In) => {
                record(Span::Blocked, since);
                woken.into_iter().for_each(|woken| record(Span::Wakeup, woken));
            }
            (Switch::In, Switch::Preempted | Switch::Blocked) => thread.ran += time - since,
            _ => {}
        }
    }

    /// After a loss or a pause, the next switch of a thread need not be the one that ends its wait.
    pub fn forget_switches(&mut self) {
        self.living.values_mut().for_each(|thread| thread.last_switch = None);
    }

    pub fn used(
        &mut self,
        recorder: &mut Recorder,
        waits: &mut Waits,
        tid: Tid,
        usage: &Usage,
        cpu: Option<u32>,
        time: Nanos,
    ) -> Option<TaskId> {
        let thread = self.living.get_mut(&tid)?;
        recorder.activity(thread.task).usage += usage;
        self.spent += Nanos(usage.cpu());
        // System time may be in the flame without samples.
        thread.total.0 += Nanos(usage.cpu().saturating_sub(usage[Stat::System]));
        // Without a CPU, the thread was gone from /proc and these are only its counters.
        if let Some(cpu) = cpu {
            recorder.task_mut(thread.task).last_cpu = Some(cpu);
            recorder.activity(thread.task).place(cpu, Nanos(usage.cpu()));
            if let Some((Switch::In, since)) = &mut thread.last_switch {
                thread.ran += time - std::mem::replace(since, time);
            }
            waits.robbed(thread.task, thread.ran - Nanos(usage.cpu()));
            (thread.ran, thread.sampled) = (Nanos::ZERO, Nanos::ZERO);
        }
        Some(thread.task)
    }

    /// A thread's first sample comes after a whole period, so the shortest ones get none.
    pub fn many_were_too_short(&self) -> bool {
        self.unsampled > Nanos::millis(100) && self.unsampled.0 > self.spent.0 / 5
    }

    pub fn renumber(&mut self, tasks: &[TaskId]) {
        self.living.values_mut().for_each(|thread| thread.task = tasks[thread.task.index()]);
    }
}
