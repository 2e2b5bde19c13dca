//! The Redis limiter beside one minimal GCRA script call per request, on the same servers.

#[path = "../../tests/redis/server.rs"]
mod server;

use std::rc::Rc;
use std::time::{Duration, Instant};

use redis::Script;
use redis::aio::ConnectionLike;
use redis::cluster::ClusterClient;
use tidegate::redis::{OnOutage, Settings};
use tidegate::{
    AnyPolicy, FixedWindow, Funnel, LeakyBucket, Plan, Quotas, Rate, Reason, SlidingWindow,
    TokenBucket,
};
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, LocalSet};

use self::server::Server;
use crate::paired::Paired;
use crate::waiting::runtime;

const PAIRS: usize = 21;
const ROUND: Duration = Duration::from_millis(25);

/// Takes the microseconds per token and per burst; returns the wait, or 0.
const GCRA: &str = "
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local due = math.max(tonumber(redis.call('GET', KEYS[1])) or now, now) + ARGV[1]
if due - now > tonumber(ARGV[2]) then return due - now - ARGV[2] end
redis.call('SET', KEYS[1], due, 'PX', math.ceil((due - now) / 1000))
return 0";

/// Who asks for what.
#[derive(Clone, Copy)]
struct Load {
    callers: usize,
    keys: usize,
    /// Whether requests fit the limit.
    fits: bool,
}

const LONE: Load = Load { callers: 1, keys: 1_024, fits: true };
const CROWD: Load = Load { callers: 64, ..LONE };

struct Bench<'a, C> {
    servers: Vec<Server>,
    /// The baseline's.
    connection: C,
    runtime: &'a Runtime,
    paired: &'a mut Paired,
}

/// Nanoseconds per request over `each` requests from every caller.
async fn round(load: Load, each: usize, request: &Rc<impl AsyncFn(&str) -> bool + 'static>) -> f64 {
    let keys: Rc<[String]> = (0..load.keys).map(|key| format!("user-{key}")).collect();
    let (mut callers, start) = (JoinSet::new(), Instant::now());
    for caller in 0..load.callers {
        let (keys, request) = (Rc::clone(&keys), Rc::clone(request));
        callers.spawn_local(async move {
            for key in
                keys.iter().skip(caller % keys.len()).step_by(load.callers).cycle().take(each)
            {
                assert_eq!(request(key).await, load.fits);
            }
        });
    }
    callers.join_all().await;
    start.elapsed().as_nanos() as f64 / (each * load.callers) as f64
}

/// Warms up, and finds how many requests from each caller fill a round.
async fn calibrate(load: Load, request: &Rc<impl AsyncFn(&str) -> bool + 'static>) -> usize {
    let mut each = 16;
    for _ in 0..3 {
        let per_turn = round(load, each, request).await * load.callers as f64;
        each = (ROUND.as_nanos() as f64 / per_turn).ceil() as usize;
    }
    each
}

fn quotas(policies: &[AnyPolicy], settings: Settings) -> Quotas {
    let limits = ["requests", "tokens"].into_iter().zip(policies);
    let plan = limits.fold(Plan::new(), |plan, (name, policy)| plan.limit(name, *policy));
    Quotas::on_redis(plan, settings, "bench").unwrap()
}

fn slow_bucket() -> AnyPolicy {
    TokenBucket::new(Rate::per_second(1)).burst(1_000_000).into()
}

impl<C: ConnectionLike + Clone + 'static> Bench<'_, C> {
    /// No request can be answered by a fallback.
    fn settings(&self) -> Settings {
        Settings::new(self.servers[0].url()).on_outage(OnOutage::Refuse)
    }

    fn compare(&mut self, case: &str, load: Load, ours: impl AsyncFn(&str) -> bool + 'static) {
        self.servers.iter().for_each(|server| server.run("FLUSHALL"));
        let (script, connection) = (Script::new(GCRA), self.connection.clone());
        // A token a second, so that keys outlive a round on both sides.
        let burst: u64 = if load.fits { 1_000_000_000_000 } else { 1_000_000 };
        let per_token = if load.fits { 1_000_000 } else { 2 * burst };
        let baseline = Rc::new(async move |key: &str| {
            let mut call = script.key(key);
            let wait =
                call.arg(per_token).arg(burst).invoke_async::<u64>(&mut connection.clone()).await;
            wait.unwrap() == 0
        });
        let ours = Rc::new(ours);
        let mut sizes = None;
        let names = ["tidegate", "one GCRA script call"];
        self.paired.measure(("redis", case), ("ns", PAIRS), &names, || {
            LocalSet::new().block_on(self.runtime, async {
                let (our_each, its_each) = match sizes {
                    Some(sizes) => sizes,
                    None => *sizes
                        .insert((calibrate(load, &ours).await, calibrate(load, &baseline).await)),
                };
                vec![round(load, our_each, &ours).await, round(load, its_each, &baseline).await]
            })
        });
    }

    fn try_acquire(&mut self, case: &str, load: Load, policies: &[AnyPolicy], settings: Settings) {
        let quotas = quotas(policies, settings);
        self.compare(case, load, async move |key| quotas.try_acquire(key, 1).await.is_ok());
    }

    /// One key with 10,000 requests in flight, beside the same plan with no cap.
    fn compare_in_flight_cap(&mut self, callers: &str, load: Load) {
        let plan = Plan::new()
            .limit("requests", TokenBucket::new(Rate::per_second(1)).burst(1_000_000_000));
        let [capped, uncapped] = [("capped", plan.clone().in_flight(20_000)), ("uncapped", plan)]
            .map(|(name, plan)| Quotas::on_redis(plan, self.settings(), name).unwrap());
        let requests = [capped.clone(), uncapped]
            .map(|quotas| Rc::new(async move |key: &str| quotas.try_acquire(key, 1).await.is_ok()));
        let (case, mut permits) = (format!("{callers}, 10,000 in flight under a cap"), Vec::new());
        let request_count = 2_048 / load.callers.max(8);
        self.paired.measure(("redis", &case), ("ns", PAIRS), &["tidegate", "no cap"], || {
            LocalSet::new().block_on(self.runtime, async {
                while permits.len() < 10_000 {
                    permits.push(capped.try_acquire("user-0", 1).await.unwrap());
                }
                let with_cap = round(load, request_count, &requests[0]).await;
                vec![with_cap, round(load, request_count, &requests[1]).await]
            })
        });
    }

    fn run(&mut self) {
        let (slow, generous) = (Rate::per_second(1), Rate::per_minute(1_000_000_000));
        let bucket = [slow_bucket()];
        let (fixed, sliding) =
            (FixedWindow::new(generous).into(), SlidingWindow::new(generous).into());
        for (name, policies) in [
            ("token bucket", &bucket[..]),
            ("leaky bucket", &[LeakyBucket::new(slow).capacity(1_000_000).into()]),
            ("funnel", &[Funnel::new(slow).capacity(1_000_000).into()]),
            ("fixed window", &[fixed]),
            ("sliding window", &[sliding]),
            ("two limits", &[bucket[0], fixed]),
        ] {
            self.try_acquire(&format!("lone request, {name}"), LONE, policies, self.settings());
            self.try_acquire(&format!("64 callers, {name}"), CROWD, policies, self.settings());
        }
        let throng = Load { callers: 512, ..CROWD };
        self.try_acquire("512 callers, token bucket", throng, &bucket, self.settings());

        self.compare_in_flight_cap("lone request", Load { keys: 1, ..LONE });
        self.compare_in_flight_cap("64 callers", Load { keys: 1, ..CROWD });

        let hot = Load { keys: 1, ..CROWD };
        let fast = [TokenBucket::new(Rate::per_second(100_000_000)).into()];
        let leases = self.settings().leases(100_000, Duration::from_millis(100));
        self.try_acquire("64 callers, one hot key, leased", hot, &fast, leases);

        let spent = quotas(&[TokenBucket::new(Rate::per_hour(1)).into()], self.settings());
        self.compare(
            "64 callers, one refused key",
            Load { fits: false, ..hot },
            async move |key| {
                match spent.try_acquire(key, 1).await.map(drop) {
                    // The first request takes the only token.
                    Ok(()) => spent.try_acquire(key, 1).await.is_ok(),
                    Err(denied) => denied.reason() != Reason::Exhausted,
                }
            },
        );

        for verb in ["acquire", "peek of an unseen key", "request and settlement"] {
            let quotas = quotas(&bucket, self.settings());
            let request = async move |key: &str| match verb {
                "acquire" => quotas.acquire(key, 1).await.is_ok(),
                "peek of an unseen key" => quotas.peek(key, 1).await.is_ok(),
                _ => {
                    let permit = quotas.try_acquire(key, 2).await;
                    permit.is_ok_and(|permit| permit.settle("requests", 1).is_ok())
                        && quotas.flush().await.is_ok()
                }
            };
            self.compare(&format!("lone {verb}, token bucket"), LONE, request);
        }
    }
}

pub fn run(paired: &mut Paired) {
    let (servers, runtime) = (vec![Server::start()], &runtime());
    let connection = runtime.block_on(servers[0].client().get_connection_manager()).unwrap();
    Bench { servers, connection, runtime, paired }.run();

    let servers = Server::cluster();
    let client = ClusterClient::new(servers.iter().map(Server::url)).unwrap();
    let connection = runtime.block_on(client.get_async_connection()).unwrap();
    let mut bench = Bench { servers, connection, runtime, paired };
    for (callers, load) in [("lone request", LONE), ("64 callers", CROWD)] {
        let case = format!("{callers}, token bucket, three-node cluster");
        bench.try_acquire(&case, load, &[slow_bucket()], bench.settings());
    }
}
