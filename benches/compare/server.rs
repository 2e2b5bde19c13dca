//! The tower layer: beside tower_governor in process, and under wrk on loopback.

use std::convert::Infallible;
use std::future::{Ready, ready as ready_future};
use std::hint::black_box;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use axum::{Router, routing::get};
use tidegate::http::{Headers, ProxyHeader, RateLimitLayer};
use tidegate::{Changeable, Keyed, Plan, Quotas, Rate, TokenBucket};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::SmartIpKeyExtractor;

use crate::methods::ready;
use crate::paired::Paired;
use crate::plain::Plain;
use crate::shared::direct::ADMIT;
use crate::shared::{Contender, Expect, Load, plural};
use crate::waiting::runtime;

/// For each thread.
const CLIENTS: u64 = 1_000;
const MAX_KEYS: usize = 100_000;
const PROXY: [u8; 4] = [10, 0, 0, 1];

fn table(policy: TokenBucket) -> Keyed<IpAddr> {
    Keyed::new(policy, MAX_KEYS).unwrap()
}

fn layer(policy: TokenBucket) -> RateLimitLayer {
    RateLimitLayer::new(table(policy))
}

fn after_a_live_change() -> RateLimitLayer {
    let first = Changeable(TokenBucket::new(Rate::per_second(1)));
    let table = Keyed::<IpAddr, _>::new(first, MAX_KEYS).unwrap();
    table.set_policy(ADMIT.bucket()).unwrap();
    RateLimitLayer::new(table)
}

fn on_quotas() -> RateLimitLayer {
    let plan = Plan::new().limit("requests", ADMIT.bucket());
    RateLimitLayer::new(Quotas::in_memory(plan, MAX_KEYS).unwrap())
}

/// Like any real response, it has a header already.
pub fn handler(_: Request<()>) -> Ready<Result<Response<Body>, Infallible>> {
    let mut response = Response::new(Body::empty());
    response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain") });
    ready_future(Ok(response))
}

pub trait Served<B>:
    Service<Request<()>, Response = Response<B>, Error = Infallible> + Clone + Sync + 'static
{
}

impl<B, S> Served<B> for S where
    S: Service<Request<()>, Response = Response<B>, Error = Infallible> + Clone + Sync + 'static
{
}

pub fn direct(client: u64) -> Request<()> {
    from_peer((client as u32 | 0xc000_0000).to_be_bytes())
}

fn from_peer(peer: [u8; 4]) -> Request<()> {
    let mut request = Request::new(());
    request.extensions_mut().insert(ConnectInfo(SocketAddr::from((peer, 80))));
    request
}

fn proxied(client: u64) -> Request<()> {
    static LINES: std::sync::LazyLock<Vec<HeaderValue>> = std::sync::LazyLock::new(|| {
        let line = |client| format!("203.0.{}.{}", client / 256, client % 256).leak() as &str;
        (0..2 * CLIENTS).map(line).map(HeaderValue::from_static).collect()
    });
    let (mut request, name) =
        (from_peer(PROXY), const { HeaderName::from_static("x-forwarded-for") });
    request.headers_mut().insert(name, LINES[client as usize].clone());
    request
}

/// Clones the service for the request, as axum does.
#[inline(always)]
pub fn send_request<B>(service: &impl Served<B>, request: Request<()>) -> StatusCode {
    black_box(ready(service.clone().call(black_box(request))).unwrap()).status()
}

#[derive(Clone, Copy)]
struct Traffic {
    threads: u64,
    expect: Expect,
    request: fn(u64) -> Request<()>,
}

impl Traffic {
    fn on<B>(self, name: &'static str, service: impl Served<B>) -> Contender<'static> {
        let Self { threads, expect, request } = self;
        (0..threads * CLIENTS).for_each(|client| _ = send_request(&service, request(client)));
        let time = move |calls| {
            Load::on(threads, expect).time(calls, |thread, number| {
                send_request(&service, request(thread * CLIENTS + number % CLIENTS)) == 200
            })
        };
        (name, Box::new(time))
    }

    fn race(self, paired: &mut Paired, case: &str, contenders: Vec<Contender<'static>>) {
        let bare = Self { expect: Expect::Admit, ..self }.on("bare", service_fn(handler));
        let verdict = if self.expect == Expect::Admit { "an admitted" } else { "a refused" };
        let case = format!("added to {verdict} request, {case}, {}", plural(self.threads));
        paired.race_over("tower", &case, Some(bare), contenders);
    }

    fn ours(self, layer: RateLimitLayer) -> Contender<'static> {
        self.on("tidegate", layer.layer(service_fn(handler)))
    }

    fn governor(self, has_headers: bool, is_proxied: bool) -> Contender<'static> {
        macro_rules! contender {
            ($config:expr) => {{
                let layer = GovernorLayer::<_, _, Body>::new($config.finish().unwrap());
                self.on("tower_governor", layer.layer(service_fn(handler)))
            }};
        }
        let mut config = GovernorConfigBuilder::default();
        match self.expect {
            Expect::Admit => config.per_nanosecond(1).burst_size(u32::MAX),
            _ => config.per_second(3_600).burst_size(1),
        };
        match (has_headers, is_proxied) {
            (_, true) => contender!(config.key_extractor(SmartIpKeyExtractor).use_headers()),
            (true, _) => contender!(config.use_headers()),
            _ => contender!(config),
        }
    }
}

fn in_process(paired: &mut Paired) {
    let (generous, inner) = (ADMIT.bucket(), service_fn(handler));
    for threads in [1, 2] {
        let traffic = Traffic { threads, expect: Expect::Admit, request: direct };
        for (case, headers) in [("no headers", Headers::None), ("two headers", Headers::Ietf)] {
            let has_headers = headers != Headers::None;
            let leaked: &_ = Box::leak(Box::new(table(generous)));
            let contenders = vec![
                traffic.ours(layer(generous).headers(headers)),
                traffic.governor(has_headers, false),
                traffic.on(
                    "plain service",
                    Plain { table: Arc::new(table(generous)), has_headers, inner },
                ),
                traffic.on("plain service, leaked", Plain { table: leaked, has_headers, inner }),
            ];
            traffic.race(paired, case, contenders);
        }
        let variants = [
            ("two headers, after a live change", after_a_live_change()),
            ("two headers, with metrics", RateLimitLayer::new(table(generous).named("api"))),
            ("two headers, Quotas", on_quotas()),
        ];
        for (case, layer) in variants {
            traffic.race(paired, case, vec![traffic.ours(layer), traffic.governor(true, false)]);
        }
        let traffic = Traffic { request: proxied, ..traffic };
        let behind =
            layer(generous).trust_proxies(ProxyHeader::XForwardedFor, [IpAddr::from(PROXY).into()]);
        let contenders = vec![traffic.ours(behind), traffic.governor(true, true)];
        traffic.race(paired, "two headers, behind a proxy", contenders);
    }
    let traffic = Traffic { threads: 1, expect: Expect::Deny, request: direct };
    for (case, headers) in [("no headers", Headers::None), ("two headers", Headers::Ietf)] {
        let ours = traffic.ours(layer(TokenBucket::new(Rate::per_hour(1))).headers(headers));
        traffic.race(paired, case, vec![ours, traffic.governor(headers != Headers::None, false)]);
    }
}

/// Requests a second that got a 200 from one server thread, in `seconds` of wrk.
fn under_wrk(layer: Option<RateLimitLayer>, seconds: u32) -> f64 {
    let app = Router::new().route("/", get("hello"));
    let app = if let Some(layer) = layer { app.layer(layer) } else { app };
    let report = runtime().block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
                .into_future(),
        );
        let wrk = move || {
            Command::new("wrk").args(["-t1", "-c32", &format!("-d{seconds}s"), &url]).output()
        };
        tokio::task::spawn_blocking(wrk).await.unwrap().expect("wrk is installed").stdout
    });
    let report = String::from_utf8(report).unwrap();
    let after = |label| {
        Some(report.split_once(label)?.1.split_whitespace().next()?.parse::<f64>().unwrap())
    };
    let total: f64 =
        report.split_once(" requests in").unwrap().0.rsplit(' ').next().unwrap().parse().unwrap();
    after("Requests/sec:").unwrap()
        * (1.0 - after("Non-2xx or 3xx responses:").unwrap_or(0.0) / total)
}

pub fn run(paired: &mut Paired) {
    in_process(paired);
    let names = ["tidegate", "bare server", "tidegate with no headers"];
    paired.measure(("wrk", "a request under a generous limit"), ("ns", 9), &names, || {
        let generous = layer(ADMIT.bucket());
        let layers = [Some(generous.clone()), None, Some(generous.headers(Headers::None))];
        layers.map(|layer| 1e9 / under_wrk(layer, 1)).into()
    });
    paired.measure(
        ("wrk", "error of the admitted rate at 5,000/s, burst 50"),
        ("%", 1),
        &names[..1],
        || {
            let limit = layer(TokenBucket::new(Rate::per_second(5_000)).burst(50));
            vec![(under_wrk(Some(limit), 5) / 5_000.0 - 1.0).abs() * 100.0]
        },
    );
}
