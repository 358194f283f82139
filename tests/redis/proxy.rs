//! A TCP proxy in front of one of our Redis processes, for faults of the network.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::sleep,
};

use crate::support::redis::Redis;

#[derive(Default)]
pub struct Wire {
    /// How long each reply is held up.
    pub delay: Duration,
    /// How many replies to charges are still to be lost, each with its connection.
    pub lose: usize,
    pub connections: usize,
}

pub struct Proxy {
    pub url: String,
    wire: Arc<Mutex<Wire>>,
}

impl Proxy {
    pub async fn to(redis: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (port, wire) = (redis.port, Arc::<Mutex<Wire>>::default());
        let shared = wire.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                shared.lock().unwrap().connections += 1;
                tokio::spawn(relay(client, port, shared.clone()));
            }
        });
        Self { url, wire }
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        self.wire.lock().unwrap()
    }
}

async fn relay(mut client: TcpStream, port: u16, wire: Arc<Mutex<Wire>>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let replies = async {
        let mut buffer = vec![0; 65_536];
        loop {
            let length = from_server.read(&mut buffer).await?;
            let delay = {
                let mut wire = wire.lock().unwrap();
                // Only a charge is answered with a bulk string.
                let lost = wire.lose > 0 && buffer[0] == b'$';
                wire.lose -= usize::from(lost);
                if lost || length == 0 {
                    return Ok(());
                }
                wire.delay
            };
            if !delay.is_zero() {
                sleep(delay).await;
            }
            to_client.write_all(&buffer[..length]).await?;
        }
    };
    tokio::select! {
        sent = tokio::io::copy(&mut from_client, &mut to_server) => sent.map(drop),
        received = replies => received,
    }
}
