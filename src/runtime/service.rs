//! The process's service thread.
//!
//! It sleeps but for four requests. It hands the arena to peers that cannot open it through `/proc`,
//! passes on wake-ups from peers that cannot see our sockets, says what kind of memory a range is, and
//! takes delegated puts if no other thread polls. Only the last of these allocates. It also holds the
//! liveness word, so its end is how peers learn of ours.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use nix::unistd::{geteuid, getuid};

use crate::error::Result;
use crate::os::thread::Thread;
use crate::os::{datagram, futex, membarrier};
use crate::peer::liveness;
use crate::peer::local::Local;
use crate::peer::owner::OwnerId;
use crate::peer::wakeup::ring_doorbell;
use crate::rma::cooperate::PutServer;
use crate::sync::lock;

/// If the program has replaced our descriptors, no wake-up ends the wait.
const LONGEST_SLEEP_MS: i32 = 2000;

/// Dropping it ends the threads, and waits for that.
pub struct Service {
    state: Arc<State>,
    _threads: Vec<Thread>,
}

struct State {
    local: Arc<Local>,
    put_server: Arc<PutServer>,
    /// Not 0 once the thread holds the liveness word, or has failed to.
    started: AtomicU32,
    failure: OnceLock<crate::Error>,
    wants_membarrier: AtomicBool,
    stopping: AtomicBool,
}

impl Service {
    /// Returns once the process counts as alive.
    pub fn start(local: &Arc<Local>, put_server: &Arc<PutServer>) -> Result<Self> {
        let state = Arc::new(State {
            local: Arc::clone(local),
            put_server: Arc::clone(put_server),
            started: AtomicU32::new(0),
            failure: OnceLock::new(),
            wants_membarrier: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let mut service = Self {
            state: Arc::clone(&state),
            _threads: Vec::new(),
        };
        let mut spawn = |work: fn(&State)| {
            let state = Arc::clone(&state);
            Thread::spawn(move || work(&state)).map(|thread| service._threads.push(thread))
        };
        // Peers that share nothing with us but System V memory can reach no descriptor of ours.
        if local.arena.store().file().is_none() {
            spawn(State::answer_doorbell)?;
        }
        spawn(State::run)?;
        while state.started.load(Acquire) == 0 {
            futex::wait_while_zero(&state.started);
        }
        state.failure.get().map_or(Ok(service), |&error| Err(error))
    }

    /// Registers for `membarrier`, which takes too long for the program's own threads.
    pub fn register_for_membarrier(&self) {
        if !self.state.wants_membarrier.swap(true, Release) {
            self.wake();
        }
    }

    fn wake(&self) {
        let wakeups = &self.state.local.wakeups;
        match wakeups.relay[1].get() {
            Ok(relay) => _ = nix::unistd::write(relay, &0u64.to_ne_bytes()),
            Err(_) => wakeups.wake_own(0),
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if !self.state.local.is_inherited() {
            self.state.stopping.store(true, Release);
            ring_doorbell(&self.state.local.header.doorbell, 0);
            self.wake();
        }
    }
}

impl State {
    fn run(&self) {
        let (header, pipe) = (&self.local.header, &self.local.wakeups.relay[0]);
        let announce = || {
            self.started.store(1, Release);
            futex::wake_one(&self.started);
        };
        (header.owner_by_pid).store(OwnerId::own_by_pid(pipe.inode()).0, Release);
        let held = liveness::hold_during(&header.liveness, || {
            announce();
            self.serve();
        });
        if let Err(error) = held {
            self.failure.get_or_init(|| error);
            announce();
        }
    }

    fn answer_doorbell(&self) {
        while !self.stopping.load(Acquire) {
            (self.local.wakeups).answer_doorbell(&self.local.header.doorbell);
        }
    }

    fn serve(&self) {
        let (wakeups, mut has_registered) = (&self.local.wakeups, false);
        while !self.stopping.load(Acquire) {
            self.sleep();
            wakeups.mend_socket();
            let receive = || datagram::receive(lock(&wakeups.socket).get().ok()?, false).ok();
            while let Some(request) = receive() {
                self.answer(&request);
            }
            let mut number = [0; 8];
            while let Ok(relay) = wakeups.relay[0].get()
                && nix::unistd::read(relay, &mut number) == Ok(8)
            {
                wakeups.wake_own(u64::from_ne_bytes(number));
            }
            self.local.answer_page_queries();
            self.put_server.serve();
            if !has_registered && self.wants_membarrier.load(Acquire) {
                membarrier::register();
                has_registered = true;
            }
        }
    }

    fn sleep(&self) {
        let wakeups = &self.local.wakeups;
        let wait_on = |descriptor: &crate::os::descriptor::Descriptor| libc::pollfd {
            fd: descriptor.get().map_or(-1, |_| descriptor.number()),
            events: libc::POLLIN,
            revents: 0,
        };
        let mut waits = [wait_on(&lock(&wakeups.socket)), wait_on(&wakeups.relay[0])];
        // Without its other end, the pipe would always poll as hung up.
        let count = if wakeups.relay[1].get().is_ok() { 2 } else { 1 };
        // SAFETY: the array has that many entries. The lock on the socket must not be held meanwhile.
        if unsafe { libc::poll(waits.as_mut_ptr(), count, LONGEST_SLEEP_MS) } < 0 {
            // `ulimit -n` may have been set below the count.
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    fn answer(&self, request: &datagram::Received) {
        // A mere wake-up carries 0.
        let Some(from) = request.from.filter(|_| request.word != 0) else {
            return;
        };
        // In a user namespace that maps nobody, all users look alike. The secret tells them apart.
        let ours = [getuid(), geteuid()].map(|uid| uid.as_raw());
        let same_user = request
            .sender
            .is_some_and(|sender| ours.contains(&sender.uid));
        let admitted = same_user && request.word == self.local.id.secret;
        let arena = self.local.arena.store().file().filter(|_| admitted);
        let arena = arena.and_then(|file| file.get().ok());
        (self.local.wakeups).send(|socket| datagram::send(socket, &from, 0, arena));
    }
}
