//! Polls the layer's futures by hand, and moves the clock from one event to the next.

use std::{
    cell::Cell,
    net::SocketAddr,
    pin::Pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::{Request, Response};
use parking_lot::Mutex;
use tower_layer::Layer;
use tower_quota::{Headers, ManualClock, RateLimit, ResponseFuture, Rules, extract};
use tower_service::Service;

use super::{
    application::{Application, Logged},
    recorder::Recorder,
    verdict::{Decisions, Keys, Verdict},
};
use crate::{
    log::{Entry, extractor_header},
    rules_file,
};

/// What a player shares with its requests.
struct Shared {
    recorder: Arc<Mutex<Recorder>>,
    /// The clock's time, in nanoseconds since the Unix epoch.
    now: Cell<u64>,
}

/// A request that waits for its turn or for its response.
struct Running {
    response: ResponseFuture<Application, ()>,
    verdict: Option<Verdict>,
    shared: Rc<Shared>,
}

impl Future for Running {
    type Output = Verdict;

    /// Only one request is polled at a time, so whatever the callbacks record meanwhile is its own.
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Verdict> {
        let Self { response, verdict, shared } = self.get_mut();
        let is_done = response.poll_unpin(cx).is_ready();
        if let Some(verdict) = verdict {
            shared.recorder.lock().move_into(verdict, shared.now.get());
        }
        verdict.take_if(|_| is_done).map_or(Poll::Pending, Poll::Ready)
    }
}

/// Notes that a running request has been woken.
#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// One layer, and the requests that are under way in it. It needs no runtime: time passes only here.
pub struct Player {
    service: RateLimit<Application>,
    clock: ManualClock,
    shared: Rc<Shared>,
    running: FuturesUnordered<Running>,
    woken: Arc<Woken>,
    sent: u64,
}

impl Player {
    pub fn new(rules: &Rules) -> anyhow::Result<Self> {
        let recorder = Arc::new(Mutex::new(Recorder::new(rules)));
        let (on_decision, on_refusal) = (recorder.clone(), recorder.clone());
        let clock = ManualClock::new();
        // A rule's own `response` would take the place of the callback.
        let observed = rules.clone().map(|rule| rule.reveal_key(true).response(None));
        let carried = |name: &str| extract::header(extractor_header(name));
        let layer = rules_file::builder(observed.headers(Headers::None), carried)
            .clock(clock.clone())
            .on_decision(move |event| on_decision.lock().decided(event))
            .on_refusal(move |refusal, _| {
                on_refusal.lock().refused(refusal);
                Response::new("")
            })
            .build()?;
        let application = Application { clock: clock.clone(), recorder: recorder.clone() };
        Ok(Self {
            service: layer.layer(application),
            clock,
            shared: Rc::new(Shared { recorder, now: Cell::new(0) }),
            running: FuturesUnordered::new(),
            woken: Arc::default(),
            sent: 0,
        })
    }

    /// Lets time pass until `entry` starts, and sends it. `done` gets each request that ends meanwhile,
    /// so verdicts come in the order of the responses. Entries must come in the order of their starts.
    pub fn send(&mut self, entry: &Entry, mut done: impl FnMut(Verdict)) {
        if self.sent == 0 {
            self.clock.set(UNIX_EPOCH + Duration::from_nanos(entry.start));
            self.shared.now.set(entry.start);
        }
        self.run_until(entry.start, &mut done);
        self.advance(entry.start - self.shared.now.get());

        let mut request = Request::new(());
        request.extensions_mut().insert(Logged { status: entry.status, duration: entry.duration });
        *request.method_mut() = entry.method.clone();
        *request.uri_mut() = entry.target.clone().into();
        request.extensions_mut().insert(SocketAddr::new(entry.peer, 0));
        for (name, value) in &entry.headers {
            // A map that is full takes no more, as a server would not have either.
            _ = request.headers_mut().try_append(name, value.clone());
        }
        let (sequence, decisions) = (self.sent, Decisions::new());
        self.sent += 1;
        let mut running = Running {
            response: self.service.call(request),
            verdict: Some(Verdict { sequence, start: entry.start, waited: None, decisions }),
            shared: self.shared.clone(),
        };
        match (&mut running).now_or_never() {
            Some(verdict) => done(verdict),
            None => {
                self.running.push(running);
                self.woken.0.store(true, Relaxed);
            }
        }
        self.poll_woken(&mut done);
    }

    /// Lets the requests that are under way end, and returns each rule's keys.
    pub fn finish(mut self, mut done: impl FnMut(Verdict)) -> anyhow::Result<Vec<Keys>> {
        self.run_until(u64::MAX, &mut done);
        anyhow::ensure!(self.running.is_empty(), "{} requests never ended", self.running.len());
        Ok(self.shared.recorder.lock().take_keys())
    }

    /// Moves the clock from one wake-up to the next, so that each request goes on at its own time.
    fn run_until(&mut self, time: u64, done: &mut impl FnMut(Verdict)) {
        while !self.running.is_empty()
            && let Some(wait) = self.clock.next_wake()
            && wait.as_nanos() <= u128::from(time - self.shared.now.get())
        {
            self.advance(wait.as_nanos() as u64);
            self.poll_woken(done);
        }
    }

    fn advance(&self, nanos: u64) {
        if nanos > 0 {
            self.shared.now.update(|now| now + nanos);
            self.clock.advance(Duration::from_nanos(nanos));
        }
    }

    fn poll_woken(&mut self, done: &mut impl FnMut(Verdict)) {
        while self.woken.0.load(Relaxed) {
            self.woken.0.store(false, Relaxed);
            let waker = Waker::from(self.woken.clone());
            let cx = &mut Context::from_waker(&waker);
            while let Poll::Ready(Some(verdict)) = self.running.poll_next_unpin(cx) {
                done(verdict);
            }
        }
    }
}
