//! The task that keeps one server connected, for as long as its queue lives.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use super::{
    fault::Fault, session::Session, shared::Shared, transport::Transport, waitlist::Waitlist,
};

/// The pause between two tries of a server that is down.
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The pause before an idle connection that the server closed is replaced, in case it does so every time.
const RECONNECT_DELAY: Duration = Duration::from_millis(5);
/// The least time allowed for connecting, which takes several round trips. No caller waits for it past the
/// deadline.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn batch_worker<T: Transport>(transport: Arc<T>, shared: Arc<Shared>) {
    let patience = shared.options.deadline.max(MIN_CONNECT_TIMEOUT);
    let mut waitlist = Waitlist::new(shared);

    loop {
        let fault = match within(&mut waitlist, patience, transport.connect()).await {
            Some(Ok(connection)) => {
                Session::new(&*transport, &connection, &mut waitlist).run().await
            }
            Some(Err(fault)) => Some(fault),
            None => Some(Fault::Timeout(patience)),
        };

        if let Some(fault) = &fault {
            waitlist.open_breaker(fault);
        }
        let pause = if waitlist.shared.health.is_down() { RETRY_DELAY } else { RECONNECT_DELAY };
        within(&mut waitlist, pause, pending::<()>()).await;
    }
}

/// Runs `future` for at most `patience`, while no connection is ready. A caller that misses its deadline
/// meanwhile opens the breaker.
async fn within<F: Future>(
    waitlist: &mut Waitlist,
    patience: Duration,
    future: F,
) -> Option<F::Output> {
    let (mut future, end) = (pin!(future), waitlist.now() + patience);
    poll_fn(|cx| {
        waitlist.receive(cx.waker());
        if let Poll::Ready(output) = future.as_mut().poll(cx) {
            return Poll::Ready(Some(output));
        }
        if waitlist.now() >= end {
            return Poll::Ready(None);
        }
        if waitlist.is_overdue() && !waitlist.shared.health.is_down() {
            waitlist.open_breaker(&Fault::Timeout(waitlist.shared.options.deadline));
        }
        waitlist.sleep(end, !waitlist.shared.health.is_down(), Duration::ZERO, cx);
        Poll::Pending
    })
    .await
}
