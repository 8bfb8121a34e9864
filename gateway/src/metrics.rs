//! What the gateway counts, for Prometheus.

use std::io;
use std::sync::atomic::Ordering;

use isoexec_protocol::{Refused, RuntimeDir};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// A metric with one label, whose values come from a fixed set.
type By<Value, Metric> = Family<[(&'static str, Value); 1], Metric>;

pub struct Metrics {
    registry: Registry,
    pub sessions: Gauge,
    pub spares: Gauge,
    pub retained: Gauge,
    pub created: Counter,
    pub spare_misses: Counter,
    pub crashes: Counter,
    pub commits: Counter,
    pub runs: By<&'static str, Counter>,
    pub responses: By<u16, Counter>,
    pub create_seconds: Histogram,
    pub namespace_seconds: Histogram,
    pub run_seconds: Histogram,
    network_refusals: By<&'static str, Counter>,
    pub images: Gauge,
    pub image_store_bytes: Gauge,
    pub image_pulls: By<&'static str, Counter>,
    pub image_pulled_bytes: Counter,
    pub image_pull_seconds: Histogram,
    pub image_evictions: Counter,
    pub image_builds: By<&'static str, Counter>,
    pub image_build_steps: By<&'static str, Counter>,
    pub image_build_seconds: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("isoexec");
        macro_rules! register {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, Clone::clone(&metric));
                metric
            }};
        }
        let seconds = |factor| Histogram::new(exponential_buckets(0.000_125, factor, 14));
        Self {
            sessions: register!("sessions", "Sessions, active or dead", Gauge::default()),
            spares: register!("spares", "Supervisors waiting for a session", Gauge::default()),
            retained: register!(
                "retained_sessions",
                "Closed sessions whose uppers are kept",
                Gauge::default()
            ),
            created: register!("sessions_created", "Sessions created or forked", Counter::default()),
            spare_misses: register!("spare_misses", "Creates that found no spare ready", Counter::default()),
            crashes: register!(
                "supervisor_crashes",
                "Sessions whose supervisor was lost",
                Counter::default()
            ),
            commits: register!("commits", "Commits over the API", Counter::default()),
            runs: register!("runs", "Foreground runs that ended, by reason", By::<_, Counter>::default()),
            responses: register!("http_responses", "Replies, by status", By::<_, Counter>::default()),
            create_seconds: register!("create_seconds", "Time to create a session", seconds(2.0)),
            namespace_seconds: register!(
                "namespace_seconds",
                "Time from nothing to a session's namespaces",
                seconds(2.0)
            ),
            run_seconds: register!("run_seconds", "Time that a foreground run took", seconds(4.0)),
            network_refusals: register!(
                "network_refusals",
                "What private sessions were refused, by kind",
                By::<_, Counter>::default()
            ),
            images: register!("images", "Images in the store that have a name", Gauge::default()),
            image_store_bytes: register!("image_store_bytes", "Room that the store takes", Gauge::default()),
            image_pulls: register!("image_pulls", "Pulls that ended, by result", By::<_, Counter>::default()),
            image_pulled_bytes: register!("image_pulled_bytes", "Bytes of blobs pulled", Counter::default()),
            image_pull_seconds: register!(
                "image_pull_seconds",
                "Time that a successful pull took",
                Histogram::new(exponential_buckets(0.125, 2.0, 14))
            ),
            image_evictions: register!(
                "image_evictions",
                "Pulled names evicted to keep the store within its bound",
                Counter::default()
            ),
            image_builds: register!(
                "image_builds",
                "Builds that ended, by result",
                By::<_, Counter>::default()
            ),
            image_build_steps: register!(
                "image_build_steps",
                "Steps of builds, run or cached",
                By::<_, Counter>::default()
            ),
            image_build_seconds: register!(
                "image_build_seconds",
                "Time that a successful build took",
                seconds(4.0)
            ),
            registry,
        }
    }

    /// Takes over what the supervisors have counted.
    pub fn read_refusals(&self, runtime_dir: &RuntimeDir) -> io::Result<()> {
        for (kind, what) in [("connection", Refused::Connection), ("name", Refused::Name)] {
            let count = runtime_dir.counted(what)?;
            self.network_refusals.get_or_create(&[("kind", kind)]).inner().store(count, Ordering::Relaxed);
        }
        Ok(())
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}
