//! Says what a blocked thread waits for, once its stack has been unwound.

use std::sync::mpsc::Sender;

use rustc_hash::FxHashMap;

use super::locks::Locks;
use super::process_image::ProcessImage;
use super::stacks::BlockedStack;
use crate::model::{
    AwaitedIo, Endpoint, EndpointKind, EventWriter, Function, Lock, LockWord, LockWordRequest, Nanos, Origin,
    ResolvedWait, StackKey, Wait, WaitReason,
};
use crate::runtime::WaitCause;

pub struct WaitResolver {
    pub locks: Locks,
    requests: Sender<LockWordRequest>,
    /// The socket that was last looked up for a wait with each stack.
    last_sockets: FxHashMap<StackKey, Endpoint>,
}

fn with_kernel_frames(out: &mut EventWriter, mut stack: StackKey, wait: &Wait) -> StackKey {
    for name in wait.kernel.iter().rev() {
        let function =
            Function { name: name.clone(), module: "kernel".into(), origin: Origin::Kernel, unnamed: None };
        let frame = out.named_frame(function);
        stack = out.stack(Some(stack), frame);
    }
    stack
}

impl WaitResolver {
    pub fn new(requests: Sender<LockWordRequest>) -> Self {
        Self { locks: Locks::default(), requests, last_sockets: FxHashMap::default() }
    }

    /// A program that connects for each request has more sockets than can be looked up. Those that are then stand for
    /// the others of their stack, as a sample stands for the time until the next.
    fn endpoint(&mut self, wait: &Wait, stack: StackKey) -> Option<Endpoint> {
        match &wait.io {
            AwaitedIo::Unknown => None,
            AwaitedIo::Postponed => self.last_sockets.get(&stack).cloned(),
            AwaitedIo::Known(endpoint) => {
                let is_socket = matches!(endpoint.kind, EndpointKind::Peer | EndpointKind::Clients);
                if is_socket && !wait.stack.is_empty() {
                    self.last_sockets.insert(stack, endpoint.clone());
                }
                Some(endpoint.clone())
            }
        }
    }

    /// `seen` is the time of the sample on the monotonic clock.
    pub fn resolve(
        &mut self,
        out: &mut EventWriter,
        process: Option<&ProcessImage>,
        wait: &Wait,
        stack: BlockedStack,
        seen: Nanos,
    ) -> ResolvedWait {
        let pid = wait.pid;
        let endpoint = self.endpoint(wait, stack.user.key);
        let (reason, lock) = match (stack.cause, wait.futex) {
            (Some(WaitCause::Collection), _) => (WaitReason::Gc, None),
            (Some(WaitCause::Sleep), _) => (WaitReason::Sleep, None),
            (Some(WaitCause::Lock { address, name, kind, owner_word }), _) => {
                if let Some(word) = owner_word.map(|address| LockWord { pid, address }) {
                    self.locks.add_runtimes(word, address);
                    let _ = self.requests.send(LockWordRequest { word, waiter: wait.tid, seen });
                }
                (WaitReason::Lock, Some(Lock { pid, address, name: Some(name), kind }))
            }
            (None, Some(futex)) => (
                wait.reason,
                Some(self.locks.of_futex(pid, process, futex, wait.futex_pattern, &stack.innermost)),
            ),
            // A poll for one peer is how a read with a timeout waits.
            _ if endpoint.as_ref().is_some_and(|it| it.kind == EndpointKind::Peer) => {
                (WaitReason::Network, None)
            }
            _ => (wait.reason, None),
        };
        ResolvedWait {
            tid: wait.tid,
            reason,
            lock,
            endpoint,
            joined: wait.joined,
            user_stack: stack.user,
            full_stack: with_kernel_frames(out, stack.user.key, wait),
            period: wait.period,
        }
    }

    pub fn forget_keys(&mut self) {
        self.last_sockets.clear();
    }
}
