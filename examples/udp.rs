//! Limits UDP senders by address, a batch of datagrams at a time. One sender floods the server, on
//! loopback, and another keeps to the limit.
//!
//! `cargo run --release --example udp`

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use tidegate::{Keyed, Rate, TokenBucket};

const BATCH: usize = 64;
const RUN_FOR: Duration = Duration::from_secs(2);

/// Reads the datagrams that are waiting, and notes each one's sender and length.
fn receive(socket: &UdpSocket, batch: &mut Vec<(SocketAddr, u64)>) -> io::Result<()> {
    batch.clear();
    while batch.len() < BATCH {
        match socket.recv_from(&mut [0; 1_500]) {
            Ok((length, sender)) => batch.push((sender, length as u64)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Sends `count` datagrams of 100 bytes every 10 ms.
fn send(server: SocketAddr, count: u32) -> io::Result<()> {
    let (socket, start) = (UdpSocket::bind("127.0.0.1:0")?, Instant::now());
    while start.elapsed() < RUN_FOR {
        (0..count).try_for_each(|_| socket.send_to(&[0; 100], server).map(drop))?;
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    // Both senders are on this machine, so the port is part of the key. On a network, leave it out.
    let senders = Keyed::<SocketAddr>::new(TokenBucket::new(Rate::per_second(20_000)), 100_000)?;
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.set_nonblocking(true)?;
    let server = socket.local_addr()?;
    let clients = [1, 100].map(|count| thread::spawn(move || send(server, count)));

    let (mut batch, mut tallies) = (Vec::new(), BTreeMap::<_, [u64; 2]>::new());
    while !clients.iter().all(|client| client.is_finished()) {
        receive(&socket, &mut batch)?;
        senders.try_acquire_batch(
            batch.iter().map(|(sender, bytes)| (sender, *bytes)),
            |index, outcome| {
                tallies.entry(batch[index].0).or_default()[usize::from(outcome.is_err())] += 1;
            },
        );
        if batch.len() < BATCH {
            thread::sleep(Duration::from_millis(1));
        }
    }
    for client in clients {
        client.join().expect("a sender does not panic")?;
    }
    for (sender, [passed, dropped]) in tallies {
        println!("{sender}: {passed} datagrams passed, {dropped} dropped");
    }
    Ok(())
}
