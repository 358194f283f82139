//! The life of one connection: what is sent on it and when, and what its answers mean.
//!
//! A server that is silent for a deadline opens the breaker, but the connection is kept. Its late answers are
//! still recorded, and a probe follows the last of them, so the store is back as soon as the server is.

use std::{
    collections::VecDeque,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    fault::Fault,
    health::Cause,
    job::Job,
    shared::Shared,
    stopwatch::SLICES,
    transport::Transport,
    waitlist::Waitlist,
    waker::{Turn, poll_eagerly},
    window::Window,
};

/// The least time for which a silent server's answers are waited for.
const MIN_SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// The least time between two heartbeats.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// While two batches keep the server busy, a small one waits this long for more jobs.
const BATCH_DELAY: Duration = Duration::from_millis(1);

struct Call<'a> {
    future: BoxFuture<'a, Result<Reply, Fault>>,
    sent: Duration,
    /// Its own charges; 0 unless it is a batch.
    charges: usize,
    /// The charges that were under way once it was sent.
    under_way: usize,
}

enum Reply {
    Batch(Vec<Job>),
    Probe,
    Nodes(Option<u32>),
}

pub(super) struct Session<'a, T: Transport> {
    transport: &'a T,
    connection: &'a T::Connection,
    waitlist: &'a mut Waitlist,
    shared: Arc<Shared>,
    /// The calls under way, oldest first, and their charges.
    calls: VecDeque<Call<'a>>,
    under_way: usize,
    window: Window,
    /// Jobs that the server turned away unrun. They go first after a probe.
    turned_away: Vec<Job>,
    needs_probe: bool,
    /// Whether batches may follow the probe at once, as they do on a new connection.
    is_cold: bool,
    /// Whether the server has answered since the last interruption was reported.
    is_trusted: bool,
    has_answered: bool,
    /// The server's refusal. The session ends once the calls under way have.
    refusal: Option<Fault>,
    last_answer: Duration,
    last_batch: Duration,
    /// Heartbeats ride on traffic. This says that there has been some since the last one.
    has_traffic: bool,
    /// How often the count of nodes had been asked for at the last heartbeat.
    node_count_asks: u64,
    heartbeat_at: Duration,
    /// The heartbeats since the last interruption.
    heartbeats: u32,
}

impl<'a, T: Transport> Session<'a, T> {
    pub(super) fn new(
        transport: &'a T,
        connection: &'a T::Connection,
        waitlist: &'a mut Waitlist,
    ) -> Self {
        let (shared, now) = (waitlist.shared.clone(), waitlist.now());
        let options = &shared.options;
        let most = options.batch_size * options.max_batches;
        Self {
            transport,
            connection,
            waitlist,
            calls: VecDeque::new(),
            under_way: 0,
            window: Window::new(2 * options.batch_size, most, options.deadline),
            turned_away: Vec::new(),
            needs_probe: true,
            is_cold: true,
            is_trusted: false,
            has_answered: false,
            refusal: None,
            last_answer: now,
            last_batch: now,
            has_traffic: false,
            node_count_asks: 0,
            heartbeat_at: now,
            heartbeats: 0,
            shared,
        }
    }

    /// Uses the connection until it ends, and returns the fault if the breaker must open for it.
    pub(super) async fn run(mut self) -> Option<Fault> {
        let mut closed = pin!(self.transport.closed(self.connection));
        let fault = poll_eagerly(|turn| match self.poll(closed.as_mut(), turn) {
            Ok(()) => Poll::Pending,
            Err(fault) => Poll::Ready(fault),
        })
        .await;
        // Answers may have come in just before the end.
        while let Some(mut call) = self.calls.pop_front() {
            let reply = (&mut call.future).now_or_never().unwrap_or(Err(fault.clone()));
            let _ = self.on_reply(&call, reply);
        }
        self.interrupt();
        self.waitlist.backlog.put_back(std::mem::take(&mut self.turned_away));
        match fault {
            _ if self.refusal.is_some() => None,
            Fault::Dropped(_) if self.has_answered => None,
            fault => Some(fault),
        }
    }

    fn poll(
        &mut self,
        mut closed: Pin<&mut impl Future<Output = Fault>>,
        Turn { cx, task, must_yield }: &mut Turn<'_>,
    ) -> Result<(), Fault> {
        let mut drive = |cx: &mut Context<'_>| match closed.as_mut().poll(cx) {
            Poll::Ready(fault) => Err(fault),
            Poll::Pending => Ok(()),
        };
        self.waitlist.receive(task);
        drive(cx)?;
        while let Some(mut call) = self.next_call() {
            if let Poll::Ready(reply) = call.future.as_mut().poll(cx) {
                // Answers are handled in order, below.
                call.future = Box::pin(std::future::ready(reply));
            }
            self.calls.push_back(call);
            drive(cx)?;
        }

        // One answer at a time: its callers then run, and what they queue is sent before the next answer is
        // unpacked. Otherwise the server and this node would take turns to stand idle.
        let reply = self.calls.front_mut().map(|call| call.future.as_mut().poll(cx));
        let mut grace = Duration::ZERO;
        if let Some(Poll::Ready(reply)) = reply
            && let Some(call) = self.calls.pop_front()
        {
            self.on_reply(&call, reply)?;
            cx.waker().wake_by_ref();
            *must_yield = !self.calls.is_empty();
            // The next caller's answer may be here already.
            grace = self.shared.options.deadline / SLICES;
        }
        if let Some(refusal) = self.refusal.as_ref().filter(|_| self.calls.is_empty()) {
            return Err(refusal.clone());
        }
        let wake_at = self.check_silence()?.min(self.next_send());
        self.waitlist.sleep(wake_at, !self.calls.is_empty(), grace, cx);
        Ok(())
    }

    /// Opens the breaker or gives up on a silent server. Returns when to check again.
    fn check_silence(&mut self) -> Result<Duration, Fault> {
        let Some(oldest) = self.calls.front() else { return Ok(Duration::MAX) };
        let (since, deadline) = (oldest.sent.max(self.last_answer), self.shared.options.deadline);
        if !self.shared.health.is_down() {
            if self.waitlist.now() < since + deadline {
                return Ok(since + deadline);
            }
            self.open_breaker(&Fault::Timeout(deadline));
        }
        let patience = MIN_SILENCE_TIMEOUT.max(2 * deadline);
        match since + patience {
            end if self.waitlist.now() < end => Ok(end),
            _ => Err(Fault::Timeout(patience)),
        }
    }

    fn open_breaker(&mut self, fault: &Fault) {
        self.waitlist.open_breaker(fault);
        self.turned_away.clear();
        self.interrupt();
    }

    /// Notes that the server may have restarted, or been replaced.
    fn interrupt(&mut self) {
        (self.needs_probe, self.is_cold) = (true, false);
        if std::mem::take(&mut self.is_trusted) && T::HOLDS_DATA {
            self.shared.status.record_interruption();
        }
    }

    fn may_send(&self) -> bool {
        (!self.needs_probe || self.is_cold)
            && !self.shared.health.is_down()
            && self.calls.len() < self.shared.options.max_batches
    }

    /// When the next batch may go, unless an answer comes first.
    fn batch_at(&self) -> Duration {
        let waiting = self.waitlist.backlog.len();
        if waiting == 0 || self.under_way >= self.window.size {
            Duration::MAX
        } else if self.calls.len() < 2 || waiting >= self.shared.options.batch_size / 4 {
            Duration::ZERO
        } else {
            self.last_batch + BATCH_DELAY
        }
    }

    fn wants_heartbeat(&self) -> bool {
        let status = &self.shared.status;
        status.is_node_count_wanted()
            && (self.has_traffic || status.node_count_asks() != self.node_count_asks)
    }

    /// When `next_call` will have a call, unless a job or an answer comes first.
    fn next_send(&self) -> Duration {
        match self.may_send() {
            true if self.wants_heartbeat() => self.batch_at().min(self.heartbeat_at),
            true => self.batch_at(),
            false => Duration::MAX,
        }
    }

    fn next_call(&mut self) -> Option<Call<'a>> {
        let (transport, connection, now) = (self.transport, self.connection, self.waitlist.now());
        let mut charges = 0;
        let future = if self.needs_probe && self.calls.is_empty() && self.refusal.is_none() {
            async move { transport.probe(connection).await.map(|()| Reply::Probe) }.boxed()
        } else if !self.may_send() {
            return None;
        } else if now >= self.heartbeat_at && self.wants_heartbeat() {
            let status = self.shared.status.clone();
            (self.heartbeat_at, self.has_traffic, self.node_count_asks) =
                (now + HEARTBEAT_INTERVAL, false, status.node_count_asks());
            async move { transport.heartbeat(connection, status.node()).await.map(Reply::Nodes) }
                .boxed()
        } else if now >= self.batch_at() {
            let mut jobs;
            (jobs, charges) = self.waitlist.next_batch(self.window.max_wait());
            if jobs.is_empty() {
                return None;
            }
            (self.last_batch, self.has_traffic) = (now, true);
            async move { transport.run(connection, &mut jobs).await.map(|()| Reply::Batch(jobs)) }
                .boxed()
        } else {
            return None;
        };
        self.under_way += charges;
        Some(Call { future, sent: now, charges, under_way: self.under_way })
    }

    /// `Err` ends the session at once.
    fn on_reply(&mut self, call: &Call<'_>, reply: Result<Reply, Fault>) -> Result<(), Fault> {
        let under_way = call.under_way.max(self.under_way);
        self.under_way -= call.charges;
        self.last_answer = self.waitlist.now();
        self.has_answered |= reply.is_ok();
        self.is_trusted |= reply.is_ok();
        match reply {
            Ok(Reply::Batch(jobs)) => self.on_batch(jobs, call.sent, under_way),
            Ok(Reply::Probe) => self.on_probe(call.sent),
            Ok(Reply::Nodes(None)) => {}
            Ok(Reply::Nodes(Some(nodes))) => {
                // On a server that has just come back, the other nodes may not have beaten yet.
                let floor = if self.heartbeats < 3 { self.shared.status.nodes() } else { 0 };
                self.shared.status.set_nodes(nodes.max(floor));
                self.heartbeats = self.heartbeats.saturating_add(1);
            }
            Err(Fault::ForeignValue) => self.shared.health.warn(Cause::ForeignValue, 1),
            Err(fault) if fault.is_refusal() => {
                if call.charges > 0 {
                    self.shared.health.refused_batch();
                }
                self.open_breaker(&fault);
                self.refusal = Some(fault);
            }
            Err(fault) => {
                let unexplained = matches!(fault, Fault::Dropped(_))
                    && self.has_answered
                    && !self.shared.health.is_down();
                self.shared.health.warn(Cause::Dropped, (unexplained && call.charges > 0).into());
                return Err(fault);
            }
        }
        Ok(())
    }

    fn on_batch(&mut self, mut jobs: Vec<Job>, sent: Duration, under_way: usize) {
        let (now, health) = (self.waitlist.now(), &self.shared.health);
        health.latency.record((now - sent).as_secs_f64());
        self.window.record(sent, now, under_way);
        let foreign = jobs.iter().filter(|job| job.met_foreign_value).count();
        health.warn(Cause::ForeignValue, foreign);
        health.warn(Cause::DataLost, jobs.iter().any(|job| job.found_loss).into());
        let has_decided = jobs.iter().any(|job| !job.met_foreign_value && !job.is_merge);
        jobs.retain(|job| !job.is_finished());
        if jobs.is_empty() && has_decided {
            health.decided_batch();
        }
        if health.is_down() {
            jobs.iter_mut().for_each(|job| job.set_may_have_run(false));
        } else if !jobs.is_empty() {
            jobs.retain_mut(|job| self.shared.may_retry(job));
            self.turned_away.append(&mut jobs);
            self.interrupt();
        } else if self.window.is_too_slow(under_way) {
            self.open_breaker(&Fault::Timeout(self.shared.options.deadline));
        }
    }

    fn on_probe(&mut self, sent: Duration) {
        let Shared { health, status, options, .. } = &*self.shared;
        let latency = self.waitlist.now() - sent;
        if latency <= options.deadline || !health.is_down() {
            (self.needs_probe, self.heartbeats) = (false, 0);
            self.waitlist.backlog.put_back(std::mem::take(&mut self.turned_away));
            self.window.reset(latency);
            health.close();
            status.record_return();
        }
    }
}
