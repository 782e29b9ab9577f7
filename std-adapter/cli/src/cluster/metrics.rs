//! An HTTP endpoint with a server's metrics in the Prometheus text format.

use std::convert::Infallible;
use std::fmt::Write as _;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{future, io, thread};

use embersync::cluster::{Monitor, ServerStatus, TableStatus};
use embersync::{Result, error};
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

/// The delay before accepting connections again after an error, such as a lack of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
// Clients are not authenticated, so these limits bound the memory and file descriptors that they take from the shards.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 256;
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Serves the metrics of `monitor` at `address` until the process exits, and returns the bound address.
pub(super) fn start_endpoint(address: &str, monitor: Monitor) -> Result<SocketAddr> {
    let start = || -> io::Result<SocketAddr> {
        let listener = std::net::TcpListener::bind(address)?;
        let bound_address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        thread::Builder::new()
            .name("embersync-metrics".into())
            .spawn(move || runtime.block_on(accept_connections(listener, monitor)))?;
        Ok(bound_address)
    };
    start().map_err(|cause| error!(Io, "cannot serve metrics at {address}: {cause}"))
}

async fn accept_connections(listener: TcpListener, monitor: Monitor) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let monitor = monitor.clone();
        tokio::spawn(async move {
            serve_connection(stream, monitor).await;
            drop(permit);
        });
    }
}

/// Responds to one request. An error or a timeout only closes the connection.
async fn serve_connection(stream: TcpStream, monitor: Monitor) {
    let service = service_fn(move |request: Request<Incoming>| {
        future::ready(Ok::<_, Infallible>(build_response(&request, &monitor)))
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).half_close(true).title_case_headers(true).max_buf_size(MAX_BUFFER_BYTES);
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}

fn build_response(request: &Request<Incoming>, monitor: &Monitor) -> Response<String> {
    let (status_code, body, (name, value)) = match (request.uri().path(), request.method().as_str()) {
        ("/metrics", "GET" | "HEAD") => {
            let body = render_metrics(&monitor.read().unwrap_or_default());
            (StatusCode::OK, body, (CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8"))
        }
        ("/metrics", _) => (StatusCode::METHOD_NOT_ALLOWED, "use GET or HEAD\n".into(), (ALLOW, "GET, HEAD")),
        _ => (StatusCode::NOT_FOUND, "see /metrics\n".into(), (CONTENT_TYPE, "text/plain")),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status_code;
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

fn render_metrics(status: &ServerStatus) -> String {
    let sample_server = |value: u64| vec![(String::new(), value)];
    let sample_tables = |value: fn(&TableStatus) -> u64| {
        let escape_label = |name: &str| name.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        status
            .tables
            .iter()
            .map(|table| (format!("{{table=\"{}\"}}", escape_label(&table.name)), value(table)))
            .collect()
    };
    let mut text = String::new();
    for (name, help, samples) in [
        ("steps_total", "Steps applied.", sample_server(status.steps)),
        ("rows_pulled_total", "Rows sent in replies.", sample_server(status.rows_pulled)),
        ("rows_pushed_total", "Rows of gradients received.", sample_server(status.rows_pushed)),
        ("memory_bytes", "Bytes allocated for rows and staging.", sample_server(status.memory)),
        ("max_memory_bytes", "Limit of the allocated bytes.", sample_server(status.max_memory)),
        ("table_rows", "Written rows in this shard.", sample_tables(|table| table.rows)),
        ("table_steps_total", "Steps that advanced the table.", sample_tables(|table| table.step)),
        (
            "table_admitted_rows_total",
            "Rows that steps created under a lifecycle.",
            sample_tables(|table| table.lifecycle.admitted),
        ),
        ("table_expired_rows_total", "Rows that ttl_steps removed.", sample_tables(|table| table.lifecycle.expired)),
        ("table_evicted_rows_total", "Rows that max_rows removed.", sample_tables(|table| table.lifecycle.evicted)),
    ] {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP embersync_{name} {help}\n# TYPE embersync_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(text, "embersync_{name}{labels} {value}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_name_is_escaped_in_its_label() {
        let (mut status, mut table) = (ServerStatus::default(), TableStatus::default());
        (table.name, table.rows) = ("a\"} 1\nb\\".into(), 5);
        status.tables.push(table);
        let text = render_metrics(&status);
        assert!(text.lines().any(|line| line == r#"embersync_table_rows{table="a\"} 1\nb\\"} 5"#), "{text}");
    }
}
