//! Sets up logging to standard error, and the export of traces to an OTLP collector.

use std::{
    env,
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use serde::Deserialize;
use tracing::Level;
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{LevelFilter, Targets},
    fmt,
    layer::SubscriberExt,
};

/// How long the process waits at exit for the remaining spans to be exported.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static NEEDS_REQUEST_SPANS: AtomicBool = AtomicBool::new(false);

/// Returns whether a request needs its span even if it succeeds, because traces are exported or the log is
/// more verbose than `info`.
pub fn needs_request_spans() -> bool {
    NEEDS_REQUEST_SPANS.load(Ordering::Relaxed)
}

/// The format of the log lines on standard error.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Whether a command exports traces.
#[derive(Clone, Copy)]
pub enum TraceExport {
    /// Export them if an OTLP endpoint is set in the environment.
    IfConfigured,
    Disabled,
}

/// Keeps the trace exporter running, if there is one. Dropping it exports the remaining spans.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Installs the global `tracing` subscriber.
    ///
    /// Must be called outside the tokio runtime, because the exporter uses a blocking HTTP client.
    pub fn start(format: LogFormat, trace_export: TraceExport) -> Result<Self> {
        let filter = EnvFilter::builder().with_env_var("SCROLLGATE_LOG");
        let filter = filter.with_default_directive(LevelFilter::INFO.into()).from_env();
        let logs = fmt::layer().with_writer(io::stderr).with_target(false);
        let logs = match format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let provider = match trace_export {
            TraceExport::IfConfigured => tracer_provider().context("cannot export traces")?,
            TraceExport::Disabled => None,
        };
        let traces = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("scrollgate"));
            layer.with_filter(Targets::new().with_target("scrollgate", Level::INFO))
        });
        let filter = filter.context("SCROLLGATE_LOG")?;
        let is_verbose = filter.max_level_hint().is_none_or(|level| level > LevelFilter::INFO);
        NEEDS_REQUEST_SPANS.store(is_verbose || provider.is_some(), Ordering::Relaxed);
        let logs = logs.with_filter(filter);
        // Do not use `SubscriberInitExt::init`, which also installs a bridge from the `log` crate.
        // With that bridge, each of rdkafka's calls to `log_enabled!` makes a filtered layer drop
        // the next event or span.
        let subscriber = tracing_subscriber::registry().with(logs).with(traces);
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(Self(provider))
    }
}

/// Creates the tracer provider, or returns `None` if no OTLP endpoint is set. OpenTelemetry's
/// standard `OTEL_*` variables configure the endpoint and the sampling.
fn tracer_provider() -> Result<Option<SdkTracerProvider>> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    if !is_set("OTEL_EXPORTER_OTLP_ENDPOINT") && !is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
        return Ok(None);
    }
    let name = env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "scrollgate".into());
    let provider = SdkTracerProvider::builder()
        .with_resource(Resource::builder().with_service_name(name).build())
        .with_batch_exporter(SpanExporter::builder().with_http().build()?);
    Ok(Some(provider.build()))
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(provider) = &self.0 {
            let _ = provider.shutdown_with_timeout(FLUSH_TIMEOUT);
        }
    }
}
