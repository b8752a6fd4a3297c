//! Follows each living thread through its context switches, and times its waits.

use rustc_hash::FxHashMap;

use super::offcpu::Waits;
use crate::model::{
    Id, Nanos, Pid, Recorder, Sampler, Span, Stat, Switch, Task, TaskId, TaskKey, Text, Tid, Usage,
};

struct Thread {
    task: TaskId,
    last_switch: Option<(Switch, Nanos)>,
    /// When it became ready to run, while its last switch still has it blocked.
    woken: Option<Nanos>,
    /// Its CPU time since /proc was last read, by switch records and by samples. These count only if the thread
    /// ends before the next read.
    ran: Nanos,
    sampled: Nanos,
    /// CPU time that /proc has shown and that has no sample yet. A sample of the ptrace sampler weighs all the time
    /// since the one before, and so pays this off first.
    backlog: Nanos,
    has_all_switches: bool,
}

#[derive(Default)]
pub struct Threads {
    living: FxHashMap<Tid, Thread>,
}

impl Threads {
    fn thread(&mut self, recorder: &mut Recorder, pid: Pid, tid: Tid, time: Nanos) -> &mut Thread {
        self.living.entry(tid).or_insert_with(|| {
            let key = TaskKey { tid, start: time };
            let task = Task { key, pid, name: "[unknown]".into(), end: None, last_cpu: None };
            Thread {
                task: recorder.add_task(task),
                last_switch: None,
                woken: None,
                ran: Nanos::ZERO,
                sampled: Nanos::ZERO,
                backlog: Nanos::ZERO,
                has_all_switches: false,
            }
        })
    }

    pub fn name(&mut self, recorder: &mut Recorder, pid: Pid, tid: Tid, name: Text, time: Nanos) {
        let task = self.thread(recorder, pid, tid, time).task;
        recorder.task_mut(task).name = name;
    }

    /// A new thread has its parent's name until it takes another.
    pub fn fork(&mut self, recorder: &mut Recorder, parent: Tid, pid: Pid, tid: Tid, time: Nanos) {
        if !self.living.contains_key(&tid)
            && let Some(parent) = self.task(parent)
        {
            let name = recorder.recording().tasks[parent].name.clone();
            self.name(recorder, pid, tid, name, time);
        }
    }

    /// Ends a thread, and infers the CPU time that it used after /proc was last read.
    pub fn exit(&mut self, recorder: &mut Recorder, tid: Tid, time: Nanos) {
        let Some(thread) = self.living.remove(&tid) else { return };
        recorder.task_mut(thread.task).end = Some(time);
        let ran = match thread.last_switch {
            Some((Switch::In, since)) => thread.ran + (time - since),
            _ => thread.ran,
        };
        // Switch records are exact, unless some were lost or paused.
        let unread = if thread.has_all_switches { ran } else { ran.max(thread.sampled - thread.backlog) };
        if unread > Nanos::ZERO {
            recorder.activity(thread.task).usage[Stat::CpuInferred] += unread.0;
        }
    }

    /// Takes note of a sample that stands for `cpu_time`, and returns its thread's task.
    pub fn sampled(
        &mut self,
        recorder: &mut Recorder,
        pid: Pid,
        tid: Tid,
        cpu_time: Nanos,
        time: Nanos,
    ) -> TaskId {
        let thread = self.thread(recorder, pid, tid, time);
        thread.sampled += cpu_time;
        thread.task
    }

    /// The task that holds what is about a whole process: its main thread, or else its oldest living one.
    pub fn representative(&self, recorder: &Recorder, pid: Pid) -> Option<TaskId> {
        let tasks = &recorder.recording().tasks;
        let oldest =
            || self.living.values().map(|thread| thread.task).filter(|&task| tasks[task].pid == pid).min();
        self.task(pid.main_thread()).or_else(oldest)
    }

    pub fn have_all_ended(&self) -> bool {
        self.living.is_empty()
    }

    /// Enters a collector's pause. It stops the whole process, so it counts once.
    pub fn paused(&self, recorder: &mut Recorder, pid: Pid, length: Nanos) {
        if let Some(task) = self.representative(recorder, pid) {
            recorder.activity(task).timings.entry(Span::GcPause).or_default().histogram.record(length);
        }
    }

    pub fn task(&self, tid: Tid) -> Option<TaskId> {
        self.living.get(&tid).map(|thread| thread.task)
    }

    /// When the thread blocked, if switch records show that it still is.
    pub fn blocked_since(&self, tid: Tid) -> Option<Nanos> {
        let thread = self.living.get(&tid)?;
        match thread.last_switch {
            Some((Switch::Blocked, since)) if thread.woken.is_none() => Some(since),
            _ => None,
        }
    }

    pub fn switch(
        &mut self,
        recorder: &mut Recorder,
        waits: &mut Waits,
        tid: Tid,
        switch: Switch,
        time: Nanos,
    ) {
        let waker = if let Switch::WokenBy(waker) = switch { self.task(waker) } else { None };
        let Some(thread) = self.living.get_mut(&tid) else { return };
        if switch.is_wakeup() || switch == Switch::In {
            waits.woke(thread.task, waker, time);
        }
        if switch.is_wakeup() {
            if let Some((Switch::Blocked, _)) = thread.last_switch {
                thread.woken.get_or_insert(time);
            }
            return;
        }
        let has_not_run = thread.last_switch.is_none() && thread.sampled + thread.ran == Nanos::ZERO;
        if switch == Switch::In && has_not_run {
            thread.has_all_switches = true;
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
                if let Some(woken) = woken {
                    record(Span::Wakeup, woken);
                }
            }
            (Switch::In, Switch::Preempted | Switch::Blocked) => thread.ran += time - since,
            _ => {}
        }
    }

    /// After a loss or a pause, the next switch of a thread need not be the one that ends its wait.
    pub fn forget_switches(&mut self) {
        for thread in self.living.values_mut() {
            thread.last_switch = None;
            thread.has_all_switches = false;
        }
    }

    /// Takes in what a thread has used since /proc was last read.
    pub fn used(
        &mut self,
        recorder: &mut Recorder,
        waits: &mut Waits,
        tid: Tid,
        usage: &Usage,
        cpu: Option<u32>,
        time: Nanos,
    ) {
        let Some(thread) = self.living.get_mut(&tid) else { return };
        recorder.activity(thread.task).usage += usage;
        // Without a CPU, the thread was gone from /proc and these are only its hardware counters.
        let Some(cpu) = cpu else { return };
        let cpu_time = Nanos(usage.cpu());
        recorder.task_mut(thread.task).last_cpu = Some(cpu);
        recorder.activity(thread.task).place(cpu, cpu_time);
        if let Some((Switch::In, since)) = &mut thread.last_switch {
            thread.ran += time - *since;
            *since = time;
        }
        waits.stolen(thread.task, thread.ran - cpu_time);
        if recorder.recording().meta.access.sampler == Sampler::Ptrace {
            thread.backlog = thread.backlog + cpu_time - thread.sampled;
        }
        thread.ran = Nanos::ZERO;
        thread.sampled = Nanos::ZERO;
    }

    pub fn renumber(&mut self, tasks: &[TaskId]) {
        for thread in self.living.values_mut() {
            thread.task = tasks[thread.task.index()];
        }
    }
}
