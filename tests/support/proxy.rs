//! A TCP proxy in front of a local server, which adds the faults of a network.
//!
//! It runs on threads of its own, so a busy or paused runtime does not change its timing.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, MutexGuard, mpsc},
    thread,
    time::{Duration, Instant},
};

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    target: u16,
    round_trip: Duration,
    stalled: bool,
    cut: bool,
    dropped: bool,
    replies_to_lose: usize,
    /// A request with these bytes loses its reply.
    fatal_word: Option<&'static [u8]>,
    connections: usize,
    sockets: Vec<TcpStream>,
}

impl Proxy {
    /// A proxy to this loopback port.
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        proxy.redirect(target);
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.state().dropped) {
                // A server that is down shows as a connection that closes at once.
                let _ = connect(client, &shared);
            }
        });
        proxy
    }

    /// Its URL, if the server is a Redis.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Delays each direction by half of `round_trip`, without limiting the bandwidth.
    pub fn set_latency(&self, round_trip: Duration) {
        self.change(|state| state.round_trip = round_trip);
    }

    /// Holds all bytes until `resume`.
    pub fn stall(&self) {
        self.change(|state| state.stalled = true);
    }

    /// Closes all connections, with the bytes on their way, and each new one until `resume`.
    pub fn cut(&self) {
        self.change(|state| {
            (state.cut, state.stalled) = (true, false);
            state.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        });
    }

    pub fn resume(&self) {
        self.change(|state| (state.stalled, state.cut) = (false, false));
    }

    /// Sends new connections to another port.
    pub fn redirect(&self, target: u16) {
        self.change(|state| state.target = target);
    }

    /// Closes the connection in place of each of the next `count` replies to a batch of Redis charges.
    pub fn lose_replies(&self, count: usize) {
        self.change(|state| state.replies_to_lose = count);
    }

    /// The same for the next batch that has `word` in it.
    pub fn lose_reply_to(&self, word: &'static [u8]) {
        self.change(|state| state.fatal_word = Some(word));
    }

    pub fn replies_to_lose(&self) -> usize {
        let state = self.shared.state();
        state.replies_to_lose + usize::from(state.fatal_word.is_some())
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.shared.state().connections
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state());
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.change(|state| state.dropped = true);
        // The listening thread sees `dropped` with its next connection.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Waits until bytes that were read at `read` have crossed the link.
    fn delay(&self, read: Instant) {
        let mut state = self.state();
        loop {
            let left = (state.round_trip / 2).saturating_sub(read.elapsed());
            state = match state.stalled {
                true => self.changed.wait(state).unwrap(),
                false if left.is_zero() => return,
                false => self.changed.wait_timeout(state, left).unwrap().0,
            };
        }
    }

    fn inspect(&self, request: &[u8]) {
        let mut state = self.state();
        let found =
            state.fatal_word.take_if(|word| request.windows(word.len()).any(|it| it == *word));
        state.replies_to_lose += usize::from(found.is_some());
    }

    fn loses(&self, reply: &[u8]) -> bool {
        let mut state = self.state();
        // Only a batch is answered with a bulk string.
        let lost = state.replies_to_lose > 0 && matches!(reply, [b'$', b'0'..=b'9', ..]);
        state.replies_to_lose -= usize::from(lost);
        lost
    }
}

fn connect(client: TcpStream, shared: &Arc<Shared>) -> io::Result<()> {
    let mut state = shared.state();
    state.connections += 1;
    if state.cut {
        return Ok(());
    }
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, state.target))?;
    state.sockets.retain(|socket| socket.peer_addr().is_ok());
    for (from, to, is_reply) in [(&client, &server, false), (&server, &client, true)] {
        to.set_nodelay(true)?;
        state.sockets.push(to.try_clone()?);
        relay(from.try_clone()?, to.try_clone()?, is_reply, shared);
    }
    Ok(())
}

fn relay(mut from: TcpStream, mut to: TcpStream, is_reply: bool, shared: &Arc<Shared>) {
    let (link, arrivals) = mpsc::channel::<(Instant, Vec<u8>)>();
    let (reader, writer) = (shared.clone(), shared.clone());
    thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = buffer[..length].to_vec();
            if !is_reply {
                reader.inspect(&bytes);
            }
            if is_reply && reader.loses(&bytes) || link.send((Instant::now(), bytes)).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        let _ = arrivals.iter().try_for_each(|(read, bytes)| {
            writer.delay(read);
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Both);
    });
}
