//! A CPU-bound axum server on one worker thread, under open-loop Poisson load on loopback.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::error_handling::HandleErrorLayer;
use axum::http::StatusCode;
use axum::{Router, routing::get};
use tidegate::{AdaptiveLimiter, http::AdaptiveLimitLayer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep_until, timeout};
use tower::ServiceBuilder;

const HANDLER_TIME: Duration = Duration::from_millis(4);
const CLIENT_DEADLINE: Duration = Duration::from_secs(1);
const WARM_UP: Duration = Duration::from_secs(5);
const MEASURED_TIME: Duration = Duration::from_secs(8);

async fn spin() -> StatusCode {
    let start = std::time::Instant::now();
    while start.elapsed() < HANDLER_TIME {}
    StatusCode::OK
}

/// Returns whether the status was 200. Each response fits in one segment.
async fn send_request(address: SocketAddr, pool: &Mutex<Vec<TcpStream>>) -> std::io::Result<bool> {
    let idle_stream = pool.lock().unwrap().pop();
    let mut stream = match idle_stream {
        Some(stream) => stream,
        None => TcpStream::connect(address).await?,
    };
    stream.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
    let mut buffer = [0; 1_024];
    let length = stream.read(&mut buffer).await?;
    pool.lock().unwrap().push(stream);
    Ok(buffer[..length].starts_with(b"HTTP/1.1 200"))
}

/// Returns the latencies of the successes after the warm-up, and the number of requests then sent.
async fn generate_load(address: SocketAddr, load: f64) -> (Vec<Duration>, usize) {
    let (start, pool) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let (mut random, mut due, mut tasks) = (fastrand::Rng::with_seed(0), start, Vec::new());
    while due < start + WARM_UP + MEASURED_TIME {
        due += HANDLER_TIME.mul_f64(-(1.0 - random.f64()).ln() / load);
        sleep_until(due).await;
        let pool = Arc::clone(&pool);
        let task = tokio::spawn(async move {
            let sent_at = Instant::now();
            let result = timeout(CLIENT_DEADLINE, send_request(address, &pool)).await;
            matches!(result, Ok(Ok(true))).then(|| sent_at.elapsed())
        });
        tasks.extend((due >= start + WARM_UP).then_some(task));
    }
    let results = futures_util::future::join_all(tasks).await;
    (results.iter().filter_map(|result| *result.as_ref().unwrap()).collect(), results.len())
}

fn print_row(name: &str, load: f64, app: Router) {
    let server = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = server.block_on(async {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        socket.listen(1_024)
    });
    let listener = listener.unwrap();
    let address = listener.local_addr().unwrap();
    server.spawn(axum::serve(listener, app).into_future());
    let client = Builder::new_current_thread().enable_all().build().unwrap();
    let (mut latencies, request_count) = client.block_on(generate_load(address, load));
    server.shutdown_timeout(Duration::from_secs(5));

    latencies.sort();
    let capacity = MEASURED_TIME.div_duration_f64(HANDLER_TIME).min(request_count as f64);
    let goodput = 100.0 * latencies.len() as f64 / capacity;
    let median = latencies.get(latencies.len() / 2);
    let median = median.map_or("none".into(), |median| format!("{} ms", median.as_millis()));
    println!("| {name} | {load}× | {goodput:.1}% | {median} |");
}

pub fn print_table() {
    let app = Router::new().route("/", get(spin));
    println!("| limiter | load | goodput | median latency |\n|---|--:|--:|--:|");
    for load in [0.8, 2.0] {
        let layer = AdaptiveLimitLayer::new(AdaptiveLimiter::new());
        print_row("`AdaptiveLimitLayer`", load, app.clone().layer(layer));
    }
    let acc = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_: tower::BoxError| StatusCode::SERVICE_UNAVAILABLE))
        .load_shed()
        .layer(tower_acc::ConcurrencyLimitLayer::new(tower_acc::Vegas::default()));
    print_row("tower-acc Vegas", 2.0, Router::new().fallback_service(acc.service(app.clone())));
    print_row("none", 2.0, app);
}
