//! A Redis or Valkey server on loopback that lives as long as its handle.

// Each binary that includes this uses a different part.
#![allow(dead_code)]

use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use redis::{Client, FromRedisValue};
use tempfile::TempDir;

pub struct Server {
    pub port: u16,
    process: Child,
    directory: TempDir,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition was still false after 60 s");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Server {
    /// Starts the binary that `TIDEGATE_REDIS_SERVER` names, or else `redis-server`.
    pub fn start() -> Self {
        Self::start_with(String::new)
    }

    /// Starts a server with more arguments. They are made anew if a port turns out to be taken.
    pub fn start_with(mut arguments: impl FnMut() -> String) -> Self {
        let mut failure = String::new();
        for _ in 0..5 {
            match Self::launch(free_port(), &arguments()) {
                Ok(server) => return server,
                Err(log) => failure = log,
            }
        }
        panic!("the server did not start:\n{failure}")
    }

    fn launch(port: u16, arguments: &str) -> Result<Self, String> {
        let binary = env::var("TIDEGATE_REDIS_SERVER").unwrap_or_else(|_| "redis-server".into());
        let directory = TempDir::new().unwrap();
        // A Sentinel needs a file to keep its state in.
        fs::write(directory.path().join("conf"), "").unwrap();
        let process = Command::new(&binary)
            .current_dir(directory.path())
            .arg("conf")
            .args(["--bind", "127.0.0.1", "--port", &port.to_string()])
            .args(["--save", "", "--logfile", "log"])
            .args(arguments.split_whitespace())
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot run {binary}: {error}; install it or set TIDEGATE_REDIS_SERVER")
            });
        let mut server = Self { port, process, directory };
        // The log, unlike an open port, shows that it is this process that listens.
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            let log = fs::read_to_string(server.directory.path().join("log")).unwrap_or_default();
            if log.contains("Ready to accept connections") || log.contains("Sentinel ID is") {
                return Ok(server);
            }
            if server.process.try_wait().unwrap().is_some() || Instant::now() > deadline {
                return Err(log);
            }
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> Client {
        Client::open(self.url()).unwrap()
    }

    /// Runs a command, given as words, on a connection of its own.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        let arguments: Vec<_> = command.split_whitespace().collect();
        let mut connection = self.client().get_connection().unwrap();
        redis::cmd(arguments[0]).arg(&arguments[1..]).query(&mut connection).unwrap()
    }

    /// How many scripts have run to their end.
    pub fn script_calls(&self) -> u64 {
        let count = |line: &str, name: &str| -> u64 {
            let field = line.split([':', ',']).find_map(|field| field.strip_prefix(name));
            field.unwrap().parse().unwrap()
        };
        self.run::<String>("INFO commandstats")
            .lines()
            .filter(|line| line.starts_with("cmdstat_eval"))
            .map(|line| count(line, "calls=") - count(line, "failed_calls="))
            .sum()
    }

    /// As `kill -9` does.
    pub fn kill(&mut self) {
        // It fails only if the process has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// An empty server takes over the port.
    pub fn restart(&mut self, arguments: &str) {
        self.kill();
        *self = Self::launch(self.port, arguments).unwrap();
    }

    /// With `STOP` it keeps its connections and its data but responds nothing, until `CONT`.
    pub fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    /// Starts a replica, and waits until it has caught up.
    pub fn replica(&self) -> Self {
        self.run::<()>("CONFIG SET repl-diskless-sync-delay 0");
        let replica = Self::start_with(|| format!("--replicaof 127.0.0.1 {}", self.port));
        wait_until(|| replica.run::<String>("INFO replication").contains("master_link_status:up"));
        self.wait_for_replica();
        replica
    }

    /// Waits until a replica has all that has been written.
    pub fn wait_for_replica(&self) {
        // `WAIT` need only cover what its own connection wrote, so the offsets are compared.
        let offset = |label: &str| -> Option<u64> {
            let info = self.run::<String>("INFO replication");
            info.split([',', '\r', '\n']).find_map(|field| field.strip_prefix(label))?.parse().ok()
        };
        wait_until(|| self.run::<String>("INFO replication").contains("state=online"));
        let written = offset("master_repl_offset:").unwrap();
        wait_until(|| offset("offset=") >= Some(written));
    }

    /// Starts a Sentinel that knows this server as `main`, once it has seen a replica.
    pub fn sentinel(&self) -> Self {
        let sentinel = Self::start_with(|| "--sentinel".into());
        sentinel.run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", self.port));
        sentinel.run::<()>("SENTINEL SET main down-after-milliseconds 1500 failover-timeout 2000");
        let replicas = || format!("{:?}", sentinel.run::<redis::Value>("SENTINEL REPLICAS main"));
        wait_until(|| replicas().contains(r#""ok""#));
        sentinel
    }

    /// Three primaries, each with a third of the slots.
    pub fn cluster() -> Vec<Self> {
        Self::cluster_with(String::new)
    }

    /// As `cluster`, with more arguments for each node.
    pub fn cluster_with(mut arguments: impl FnMut() -> String) -> Vec<Self> {
        let mut nodes: Vec<Self> = Vec::new();
        for slots in ["0 5460", "5461 10922", "10923 16383"] {
            let mut bus = 0;
            let node = Self::start_with(|| {
                bus = free_port();
                format!(
                    "--cluster-enabled yes --cluster-port {bus} --cluster-require-full-coverage no {}",
                    arguments()
                )
            });
            node.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            for other in &nodes {
                other.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
            }
            nodes.push(node);
        }
        let is_ready = |info: String| info.contains("state:ok") && info.contains("slots_ok:16384");
        wait_until(|| nodes.iter().all(|node| is_ready(node.run("CLUSTER INFO"))));
        nodes
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
