//! What a named limiter reports.

use metrics_exporter_prometheus::PrometheusBuilder;
use tidegate::{AdaptiveLimiter, Priority, flush_metrics};

use crate::millis;

#[tokio::test(start_paused = true)]
async fn metrics_show_limit_latency_queue_and_denials() {
    let limiter = AdaptiveLimiter::new().bounds(2..=2).unwrap().named("api");
    for _ in 0..20 {
        let _guard = limiter.try_acquire("acme", Priority::Normal).unwrap();
        tokio::time::sleep(millis(10)).await;
    }
    let _guards = [(); 2].map(|()| limiter.try_acquire("acme", Priority::Normal).unwrap());
    limiter.try_acquire("acme", Priority::Low).unwrap_err();
    let mut waiter = Box::pin(limiter.acquire("acme", Priority::High));
    assert!(futures_util::poll!(&mut waiter).is_pending());

    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, flush_metrics);
    let text = recorder.handle().render();
    for expected in [
        r#"tidegate_adaptive_limit{limit="api"} 2"#,
        r#"tidegate_adaptive_in_flight{limit="api"} 2"#,
        r#"tidegate_adaptive_latency_seconds{limit="api"} 0.01"#,
        r#"tidegate_adaptive_waiters{limit="api",priority="high"} 1"#,
        r#"tidegate_adaptive_denied_total{limit="api",priority="low"} 1"#,
        r#"tidegate_adaptive_denied_total{limit="api",priority="high"} 0"#,
        r#"tidegate_admitted_total{limit="api"} 22"#,
        r#"tidegate_refused_total{limit="api"} 1"#,
    ] {
        assert!(text.lines().any(|line| line == expected), "{expected} is not in:\n{text}");
    }
}
