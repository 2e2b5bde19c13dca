//! Starts the upstreams on loopback, and stops them when dropped.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::RATE;
use crate::mock::Mock;

pub struct Server {
    child: Child,
    pub port: u16,
    _directory: TempDir,
}

impl Server {
    /// `/BURST/KEY` is limited for each key, with a `burst` of 0 or 10.
    pub fn start_nginx() -> Self {
        Self::start(|directory, port| {
            let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                .map(|kind| format!("{kind}_temp_path {kind};"))
                .concat();
            let config = format!(
                "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
                events {{ worker_connections 4096; }}
                http {{
                    access_log off; {temporary}
                    limit_req_zone $uri zone=main:1m rate={RATE}r/s;
                    server {{
                        listen 127.0.0.1:{port};
                        location /0/ {{ limit_req zone=main; empty_gif; }}
                        location /10/ {{ limit_req zone=main burst=10 nodelay; empty_gif; }}
                    }}
                }}"
            );
            fs::write(directory.join("nginx.conf"), config).unwrap();
            let mut nginx = Command::new("nginx");
            nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory);
            nginx
        })
    }

    pub fn start_express() -> Self {
        Self::start(|directory, port| {
            fs::write(directory.join("package.json"), include_str!("package.json")).unwrap();
            fs::write(directory.join("express.js"), include_str!("express.js")).unwrap();
            let mut npm = Command::new("npm");
            npm.args(["install", "--silent", "--ignore-scripts"]).current_dir(directory);
            assert!(npm.status().expect("npm must be installed").success(), "npm install failed");
            let mut node = Command::new("node");
            node.arg("express.js").arg(port.to_string()).current_dir(directory);
            node
        })
    }

    fn start(command: impl FnOnce(&Path, u16) -> Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port = bind_listener().local_addr().unwrap().port();
        let mut command = command(directory.path(), port);
        let child = command.stdin(Stdio::piped()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let (server, start) = (Self { child, port, _directory: directory }, Instant::now());
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            assert!(start.elapsed() < Duration::from_secs(20), "{command:?} did not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn bind_listener() -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()
}

/// Serves a mock until the runtime ends, and returns its port.
pub async fn serve_mock(mock: Arc<Mock>) -> u16 {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let app = axum::Router::new().fallback(async move || mock.respond().await);
    tokio::spawn(axum::serve(listener, app).into_future());
    port
}
