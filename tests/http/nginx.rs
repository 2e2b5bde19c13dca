//! Behind a real nginx. The clients are told apart by their loopback addresses.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use axum::{Router, routing::get};
use tempfile::TempDir;
use tidegate::http::{ProxyHeader, RateLimitLayer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UnixListener};
use tokio::process::{Child, Command};

use crate::create_hourly;
use crate::servers::bind_listener;

struct Nginx {
    address: SocketAddr,
    _process: Child,
    _files: TempDir,
}

impl Nginx {
    async fn start(upstream: &str) -> Self {
        let (files, address) = (TempDir::new().unwrap(), bind_listener().await.1);
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off;
                client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
                uwsgi_temp_path .; scgi_temp_path .;
                server {{
                    listen {address};
                    location / {{
                        proxy_pass http://{upstream};
                        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                        proxy_set_header X-Real-IP $remote_addr;
                    }}
                }}
            }}"
        );
        std::fs::write(files.path().join("nginx.conf"), config).unwrap();
        let mut nginx = Command::new("nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(files.path());
        let mut process =
            nginx.stdin(Stdio::null()).kill_on_drop(true).spawn().expect("nginx is on the path");
        while TcpStream::connect(address).await.is_err() {
            assert_eq!(process.try_wait().unwrap(), None, "nginx has stopped");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Self { address, _process: process, _files: files }
    }

    /// The status for 127.0.0.`host`, which claims to be `claim`.
    async fn get_status(&self, host: u8, claim: &str) -> u16 {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::new(127, 0, 0, host), 0).into()).unwrap();
        let (mut stream, mut reply) = (socket.connect(self.address).await.unwrap(), String::new());
        let request =
            format!("GET / HTTP/1.0\r\nx-forwarded-for: {claim}\r\nx-real-ip: {claim}\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply.split(' ').nth(1).unwrap().parse().unwrap()
    }

    async fn assert_limits_each_client(&self) {
        assert_eq!(self.get_status(2, "127.0.0.3").await, 200);
        assert_eq!(self.get_status(2, "203.0.113.7").await, 429);
        assert_eq!(self.get_status(3, "127.0.0.2").await, 200);
        assert_eq!(self.get_status(3, "\"").await, 429);
    }
}

fn create_app(layer: RateLimitLayer) -> Router {
    Router::new().route("/", get("hello")).layer(layer)
}

const HEADERS: [ProxyHeader; 2] = [ProxyHeader::XForwardedFor, ProxyHeader::XRealIp];

#[tokio::test]
async fn over_tcp() {
    for header in HEADERS {
        let (listener, address) = bind_listener().await;
        let layer =
            RateLimitLayer::new(create_hourly(1)).trust_proxies(header, [address.ip().into()]);
        let service = create_app(layer).into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());
        Nginx::start(&address.to_string()).await.assert_limits_each_client().await;
    }
}

#[tokio::test]
async fn over_a_unix_socket() {
    for header in HEADERS {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("app.sock");
        let app = create_app(RateLimitLayer::new(create_hourly(1)).trust_hops(header, 1));
        tokio::spawn(axum::serve(UnixListener::bind(&path).unwrap(), app).into_future());
        Nginx::start(&format!("unix:{}", path.display())).await.assert_limits_each_client().await;
    }
}
