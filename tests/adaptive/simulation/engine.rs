//! The event loop.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::gate::{Gate, Request};
use super::{CLIENT_DEADLINE, Counts, Phase, Report, Scenario};

/// The service time of a request of cost 0.
const INSTANT_SERVICE_TIME: f64 = 5e-6;
/// The latency histogram has this many buckets for each factor of e, and is centred on the median.
const BUCKETS_PER_E: f64 = 100.0;
const BUCKET_COUNT: usize = 2_000;

struct Job<P> {
    request: Request,
    admitted_at: f64,
    permit: P,
}

struct Engine<'a, G: Gate> {
    scenario: &'a Scenario,
    gate: G,
    random: fastrand::Rng,
    now: f64,
    phase: Phase,
    /// Running jobs, and the indexes of the vacant elements.
    jobs: Vec<Option<Job<G::Permit>>>,
    vacant_indexes: Vec<usize>,
    /// The bits of a completion time, which order as the time does, and an index into `jobs`.
    completions: BinaryHeap<Reverse<(u64, usize)>>,
    backend_queue: VecDeque<Job<G::Permit>>,
    busy_count: usize,
    retries: VecDeque<(f64, Request)>,
    counts: Vec<Counts>,
    histogram: Vec<u64>,
    last_denial_time: f64,
}

pub fn simulate<G: Gate>(scenario: &Scenario, gate: G, seed: u64) -> Report {
    let mut engine = Engine {
        scenario,
        gate,
        random: fastrand::Rng::with_seed(seed),
        now: 0.0,
        phase: scenario.phases[0],
        jobs: Vec::new(),
        vacant_indexes: Vec::new(),
        completions: BinaryHeap::new(),
        backend_queue: VecDeque::new(),
        busy_count: 0,
        retries: VecDeque::new(),
        counts: vec![Counts::default(); scenario.streams.len()],
        histogram: vec![0; BUCKET_COUNT],
        last_denial_time: 0.0,
    };
    engine.run();
    engine.into_report()
}

impl<G: Gate> Engine<'_, G> {
    fn run(&mut self) {
        let Scenario { backend, phases, streams, measured, .. } = self.scenario;
        let total_rate: f64 = streams.iter().map(|stream| stream.rate).sum();
        let mean_gap = backend.mean_service_time / phases[0].worker_count as f64 / total_rate;
        let (mut next_arrival, mut later_phases) = (0.0, phases[1..].iter().peekable());
        while self.now < measured.end {
            let next_completion = self.completions.peek().map(|next| f64::from_bits(next.0.0));
            let next_retry = self.retries.front().map(|(time, _)| *time);
            self.now = next_completion.into_iter().chain(next_retry).fold(next_arrival, f64::min);
            self.phase =
                *later_phases.next_if(|next| next.start <= self.now).unwrap_or(&self.phase);
            self.gate.set_time(self.now);
            if Some(self.now) == next_completion {
                self.complete_job();
            } else if Some(self.now) == next_retry {
                let (_, request) = self.retries.pop_front().unwrap();
                self.gate.submit(request);
            } else {
                next_arrival -= (1.0 - self.random.f64()).ln() * mean_gap / self.phase.load;
                let request = self.create_request(total_rate);
                self.gate.submit(request);
            }
            while let Some((request, permit)) = self.gate.take_decision() {
                self.handle_decision(request, permit);
            }
            while self.busy_count < self.phase.worker_count
                && let Some(job) = self.backend_queue.pop_front()
            {
                self.start_job(job);
            }
        }
    }

    fn create_request(&mut self, total_rate: f64) -> Request {
        let (streams, mut point) = (&self.scenario.streams, self.random.f64() * total_rate);
        let found = streams.iter().position(|stream| {
            point -= stream.rate;
            point < 0.0
        });
        let stream_index = found.unwrap_or(0);
        let stream = &streams[stream_index];
        let (tenant, priority) = (self.random.u64(stream.tenants.clone()), stream.priority);
        Request { stream_index, tenant, priority, created_at: self.now, denial_count: 0 }
    }

    fn handle_decision(&mut self, mut request: Request, permit: Option<G::Permit>) {
        let increment = f64::from(self.scenario.measured.contains(&self.now));
        let counts = &mut self.counts[request.stream_index];
        let Some(permit) = permit else {
            counts.denied += increment;
            self.last_denial_time = self.now;
            request.denial_count += 1;
            if request.denial_count <= self.scenario.retry_count {
                self.retries
                    .push_back((self.now + self.scenario.backend.mean_service_time, request));
            }
            return;
        };
        counts.admitted += increment;
        let job = Job { request, admitted_at: self.now, permit };
        if self.scenario.streams[request.stream_index].cost == 0.0 {
            self.schedule_completion(job, INSTANT_SERVICE_TIME);
        } else {
            self.backend_queue.push_back(job);
        }
    }

    fn start_job(&mut self, job: Job<G::Permit>) {
        let Scenario { backend, streams, .. } = self.scenario;
        self.busy_count += 1;
        let concurrency = (self.busy_count + self.backend_queue.len()) as f64;
        let overload = concurrency / self.phase.worker_count as f64;
        let thrashing =
            if backend.is_thrashing && overload > 1.0 { overload.powf(0.3) } else { 1.0 };
        let mean = backend.mean_service_time * streams[job.request.stream_index].cost;
        let sample = backend.distribution.sample(&mut self.random);
        self.schedule_completion(job, mean * sample * self.phase.slowdown * thrashing);
    }

    fn schedule_completion(&mut self, job: Job<G::Permit>, service_time: f64) {
        let index = self.vacant_indexes.pop().unwrap_or_else(|| {
            self.jobs.push(None);
            self.jobs.len() - 1
        });
        self.jobs[index] = Some(job);
        self.completions.push(Reverse(((self.now + service_time).to_bits(), index)));
    }

    fn complete_job(&mut self) {
        let Reverse((_, index)) = self.completions.pop().unwrap();
        let Job { request, admitted_at, permit } = self.jobs[index].take().unwrap();
        self.vacant_indexes.push(index);
        self.gate.release(permit, self.now - admitted_at);
        let Scenario { backend, streams, measured, .. } = self.scenario;
        let (cost, latency) = (streams[request.stream_index].cost, self.now - request.created_at);
        self.busy_count -= usize::from(cost > 0.0);
        if cost > 0.0 && measured.contains(&self.now) {
            let counts = &mut self.counts[request.stream_index];
            counts.slot_time += self.now - admitted_at;
            counts.served_cost += if latency <= CLIENT_DEADLINE { cost } else { 0.0 };
            let mean = backend.mean_service_time * self.phase.slowdown * cost;
            let log_ratio = (latency / mean / backend.distribution.compute_median()).ln();
            let bucket = (log_ratio * BUCKETS_PER_E + (BUCKET_COUNT / 2) as f64).round() as usize;
            self.histogram[bucket.min(BUCKET_COUNT - 1)] += 1;
        }
    }

    fn into_report(self) -> Report {
        let Scenario { backend, measured, .. } = self.scenario;
        let Phase { worker_count, slowdown, .. } = self.scenario.last_phase();
        let capacity = worker_count as f64 / slowdown / backend.mean_service_time;
        let served_cost: f64 = self.counts.iter().map(|counts| counts.served_cost).sum();
        let (response_count, mut cumulative_count) = (self.histogram.iter().sum::<u64>(), 0);
        let median_bucket = self.histogram.iter().position(|count| {
            cumulative_count += count;
            2 * cumulative_count > response_count
        });
        let median_offset =
            median_bucket.unwrap_or(BUCKET_COUNT) as f64 - (BUCKET_COUNT / 2) as f64;
        Report {
            utilization: served_cost / (measured.end - measured.start) / capacity,
            latency_ratio: (median_offset / BUCKETS_PER_E).exp(),
            streams: self.counts,
            last_denial_time: self.last_denial_time,
        }
    }
}
