//! An actix-web server that allows each client five requests a minute.
//!
//! ```sh
//! cargo run --manifest-path examples/actix/Cargo.toml
//! curl -i 127.0.0.1:8080
//! ```

mod limit;

use std::error::Error;
use std::net::{IpAddr, TcpListener};

use actix_web::dev::Server;
use actix_web::{App, HttpServer, middleware, web};
use tidegate::{Keyed, Rate, TokenBucket};

fn serve(listener: TcpListener) -> Result<Server, Box<dyn Error>> {
    // Made outside the closure, so that the workers share it.
    let clients = Keyed::<IpAddr>::new(TokenBucket::new(Rate::per_minute(5)), 100_000)?;
    let clients = web::Data::new(clients);
    let app = move || {
        App::new()
            .app_data(clients.clone())
            .wrap(middleware::from_fn(limit::limit))
            .default_service(web::to(async || "hello\n"))
    };
    Ok(HttpServer::new(app).listen(listener)?.run())
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    Ok(serve(TcpListener::bind("127.0.0.1:8080")?)?.await?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn sixth_request_is_denied() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = async move { super::serve(listener).unwrap().await };
        std::thread::spawn(|| actix_web::rt::System::new().block_on(server));
        for (status, remaining) in [(200, 4), (200, 3), (200, 2), (200, 1), (200, 0), (429, 0)] {
            let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
            stream.write_all(b"GET / HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").unwrap();
            stream.read_to_string(&mut reply).unwrap();
            assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
            assert!(reply.contains(&format!("ratelimit: \"default\";r={remaining};")), "{reply}");
            assert_eq!(reply.contains("retry-after: "), status == 429, "{reply}");
        }
    }

    #[test]
    fn the_manual_shows_this_code() {
        assert!(include_str!("../../../docs/servers.md").contains(include_str!("limit.rs")));
    }
}
