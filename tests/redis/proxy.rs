//! An address on loopback in front of a server. It can be moved, as a DNS name is in a failover:
//! new connections then go to another server, and old ones stay where they are. It can also delay,
//! stall and cut its connections.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

pub struct Proxy {
    pub port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    /// 0 once the proxy has been dropped.
    target_port: AtomicU16,
    delay_micros: AtomicU64,
    holds_commands: AtomicBool,
    holds_responses: AtomicBool,
    /// Commands that have been read, and whose responses have not been forwarded.
    pending_count: AtomicU64,
    clients: Mutex<Vec<TcpStream>>,
}

impl Proxy {
    pub fn to(port: u16) -> Self {
        Self::rewriting(port, |_| {})
    }

    /// `rewrite` sees the arguments of each command.
    pub fn rewriting(
        port: u16,
        rewrite: impl Fn(&mut Vec<Vec<u8>>) + Clone + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(State { target_port: port.into(), ..State::default() });
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| state.target_port.load(SeqCst) != 0) {
                let (state, rewrite) = (state.clone(), rewrite.clone());
                thread::spawn(move || relay(client, state, rewrite));
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn move_to(&self, port: u16) {
        self.state.target_port.store(port, SeqCst);
    }

    /// Delays each command, one after another, as a busy server does.
    pub fn set_delay(&self, delay: Duration) {
        self.state.delay_micros.store(delay.as_micros() as u64, SeqCst);
    }

    pub fn hold_commands(&self, is_held: bool) {
        self.state.holds_commands.store(is_held, SeqCst);
    }

    pub fn hold_responses(&self, is_held: bool) {
        self.state.holds_responses.store(is_held, SeqCst);
    }

    pub fn is_idle(&self) -> bool {
        self.state.pending_count.load(SeqCst) == 0
    }

    /// Closes every client's connection. Commands that it has sent still reach the server.
    pub fn cut_connections(&self) {
        for client in self.state.clients.lock().unwrap().drain(..) {
            // It fails only if the client has closed the connection already.
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

fn wait_while(flag: &AtomicBool) {
    while flag.load(SeqCst) {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Keeps a copy of what is read.
struct Recorder<'a>(&'a TcpStream, Vec<u8>);

impl Read for Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.extend(&buffer[..length]);
        Ok(length)
    }
}

fn relay(
    client: TcpStream,
    state: Arc<State>,
    rewrite: impl Fn(&mut Vec<Vec<u8>>),
) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", state.target_port.load(SeqCst)))?;
    [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    state.clients.lock().unwrap().push(client.try_clone()?);
    let (responses, mut back, shared) = (server.try_clone()?, client.try_clone()?, state.clone());
    thread::spawn(move || {
        let (mut parser, mut recorder) = (redis::Parser::new(), Recorder(&responses, Vec::new()));
        while parser.parse_value(&mut recorder).is_ok() {
            wait_while(&shared.holds_responses);
            // After a cut the responses are still counted.
            let _ = back.write_all(&std::mem::take(&mut recorder.1));
            shared.pending_count.fetch_sub(1, SeqCst);
        }
        back.shutdown(Shutdown::Both)
    });
    let mut parser = redis::Parser::new();
    while let Ok(value) = parser.parse_value(&client) {
        state.pending_count.fetch_add(1, SeqCst);
        let mut arguments: Vec<Vec<u8>> = redis::from_redis_value(value).unwrap();
        wait_while(&state.holds_commands);
        thread::sleep(Duration::from_micros(state.delay_micros.load(SeqCst)));
        rewrite(&mut arguments);
        server.write_all(&redis::Cmd::new().arg(arguments).get_packed_command())?;
    }
    server.shutdown(Shutdown::Write)
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.hold_commands(false);
        self.hold_responses(false);
        self.move_to(0);
        // Wakes the thread that accepts, so that it ends.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
