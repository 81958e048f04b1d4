//! Logs on standard error, and traces to an OTLP collector.

use std::{
    env,
    io::{self, IsTerminal},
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

const FLUSH_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Dropping it sends the last spans.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// It must be called outside the runtime, because the exporter blocks.
    pub fn start(format: LogFormat, may_trace: bool) -> Result<Self> {
        let filter = EnvFilter::builder().with_env_var("SCROLLGATE_LOG");
        let filter = filter.with_default_directive(LevelFilter::INFO.into()).from_env();
        let logs = fmt::layer().with_writer(io::stderr).with_target(false);
        let logs = match format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let provider = if may_trace { provider().context("cannot export traces")? } else { None };
        let traces = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("scrollgate"));
            layer.with_filter(Targets::new().with_target("scrollgate", Level::INFO))
        });
        let logs = logs.with_filter(filter.context("SCROLLGATE_LOG")?);
        // Not `init`, whose bridge from the `log` crate makes a filtered layer drop the line or the
        // span that follows each of rdkafka's calls to `log_enabled!`.
        let subscriber = tracing_subscriber::registry().with(logs).with(traces);
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(Self(provider))
    }
}

/// OpenTelemetry's own variables say where to, and how much.
fn provider() -> Result<Option<SdkTracerProvider>> {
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
            let _ = provider.shutdown_with_timeout(FLUSH_TIME);
        }
    }
}
