//! The scheduler's HTTP server: a page for people and JSON for programs, behind a token.

mod api;

use axum::{
    Router,
    extract::{Query, Request, State},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{Error, driver::Inbox, server::dialable};

/// The page runs only its own script, and loads nothing from anywhere else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'";

/// Gives the link with its token, and the future that serves it until `stop`.
pub(crate) async fn bind(
    address: &str,
    token: String,
    inbox: Inbox,
    stop: CancellationToken,
) -> Result<(String, impl Future<Output = ()> + use<>), Error> {
    let full = match address.trim_start_matches("http://").trim_end_matches('/') {
        port if !port.contains(':') => format!("127.0.0.1:{port}"),
        port if port.starts_with(':') => format!("127.0.0.1{port}"),
        full => full.into(),
    };
    let listener =
        TcpListener::bind(&full).await.map_err(|cause| Error::Dashboard { address: full, cause })?;
    let link =
        format!("{}/?token={token}", dialable(&listener.local_addr()?.into())?).replacen("tcp", "http", 1);
    let script = || async { ([(header::CONTENT_TYPE, "text/javascript")], include_str!("page.js")) };
    let router = Router::new()
        .route("/", get(page))
        .route("/page.js", get(script))
        .nest("/api/v1", api::routes(inbox))
        .layer(middleware::from_fn_with_state(blake3::hash(token.as_bytes()), guard))
        .route("/health", get(|| async { "ok\n" }));
    Ok((
        link,
        async move { drop(stop.run_until_cancelled(axum::serve(listener, router).into_future()).await) },
    ))
}

#[derive(Deserialize)]
struct Credentials {
    token: Option<String>,
}

async fn guard(
    State(expected): State<blake3::Hash>,
    Query(query): Query<Credentials>,
    request: Request,
    next: Next,
) -> Response {
    let bearer = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    // Hashes compare in constant time.
    if !bearer.or(query.token.as_deref()).is_some_and(|token| blake3::hash(token.as_bytes()) == expected) {
        let help = "This needs the dashboard's token. Open the link that the scheduler printed, or client.dashboard_link.\n";
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], help).into_response();
    }
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, next.run(request).await).into_response()
}

async fn page(Query(query): Query<Credentials>) -> Html<String> {
    let token: String = query.token.unwrap_or_default().chars().filter(char::is_ascii_hexdigit).collect();
    Html(include_str!("page.html").replace("{token}", &token))
}
