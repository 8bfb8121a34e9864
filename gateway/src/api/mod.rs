//! The HTTP API. Each module is one resource: it validates, then hands a typed request to a supervisor.

mod archive;
mod artifacts;
mod auth;
mod body;
mod builds;
mod capabilities;
mod checkpoints;
mod error;
mod escape;
mod events;
mod file_calls;
mod files;
mod forward;
mod images;
mod json;
mod listing;
mod network;
pub mod openapi;
mod proxy;
mod query_keys;
mod run_spec;
mod runs;
mod sessions;
mod spec;
mod unread;
mod upload;
mod wire;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::from_extractor_with_state;
use axum::response::{IntoResponse, Response};
use isoexec_protocol::{Answer, Call, Kind, Uuid};
use tower_service::Service;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::artifacts::{ChangeEntry, ChangeList, CommitResult, DiffFormat};
pub use self::auth::Tokens;
use self::body::Room;
pub use self::checkpoints::MAX_FORKS;
use self::error::ApiError;
use self::query_keys::{DeclaredKeys, OnlyDeclaredKeys};
pub use self::run_spec::MAX_TEXT_BYTES;
pub use self::runs::RunStatus;
pub use self::spec::{Defaults, SessionSettings};
use self::unread::Unread;
pub use self::wire::Timestamp;
use crate::images::Images;
use crate::metrics::Metrics;
use crate::probe::{Feature, Findings};
use crate::service::Sessions;
use crate::settings::ExecdUrl;
use crate::supervisors::Table;

const PREFIX: &str = "/v1/isolated";

/// What every handler has.
pub struct Api {
    pub sessions: Sessions,
    pub images: Arc<Images>,
    pub table: Arc<Table>,
    pub findings: Findings,
    pub metrics: Arc<Metrics>,
    pub defaults: Defaults,
    pub merge_stderr: bool,
    pub tokens: Tokens,
    pub execd_url: Option<ExecdUrl>,
}

impl Api {
    /// Makes a call that has only one reply.
    async fn ask<A: Answer>(&self, session: Uuid, call: Call<A>) -> error::Result<A> {
        Ok(self.sessions.link(session).await?.ask(call).await?)
    }
}

type Shared = State<Arc<Api>>;

/// Bytes, as they are.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Binary(#[expect(dead_code, reason = "it only names a schema")] Vec<u8>);

fn routes() -> OpenApiRouter<Arc<Api>> {
    let isolated = OpenApiRouter::new()
        .routes(routes!(capabilities::capabilities))
        .routes(routes!(capabilities::metrics))
        .routes(routes!(capabilities::openapi))
        .routes(routes!(sessions::create))
        .routes(routes!(listing::list, listing::delete_labelled))
        .routes(routes!(sessions::get, sessions::delete))
        .routes(routes!(sessions::keep_alive))
        .routes(routes!(network::set))
        .routes(routes!(runs::start))
        .routes(routes!(runs::list))
        .routes(routes!(runs::get))
        .routes(routes!(runs::interrupt))
        .routes(routes!(runs::events))
        .routes(routes!(runs::logs))
        .routes(routes!(runs::stdin))
        .routes(routes!(runs::resize))
        .routes(routes!(runs::screen))
        .routes(routes!(files::info))
        .routes(routes!(files::download))
        .routes(routes!(upload::upload))
        .routes(routes!(archive::download_archive, archive::upload_archive))
        .routes(routes!(files::remove_files))
        .routes(routes!(files::move_files))
        .routes(routes!(files::set_permissions))
        .routes(routes!(files::replace))
        .routes(routes!(files::search))
        .routes(routes!(files::list_directory))
        .routes(routes!(files::make_directories, files::remove_directories))
        .routes(routes!(artifacts::changes))
        .routes(routes!(artifacts::diff))
        .routes(routes!(artifacts::apply))
        .routes(routes!(artifacts::commit))
        .routes(routes!(checkpoints::take, checkpoints::list))
        .routes(routes!(checkpoints::delete))
        .routes(routes!(checkpoints::rollback))
        .routes(routes!(checkpoints::fork))
        .routes(routes!(checkpoints::snapshot))
        .routes(routes!(images::list, images::remove))
        .routes(routes!(images::pull))
        .routes(routes!(images::push))
        .routes(routes!(images::import))
        .routes(routes!(images::export))
        .routes(routes!(builds::build))
        .routes(routes!(images::tag))
        .routes(routes!(images::prune));
    OpenApiRouter::new().routes(routes!(ping)).nest(PREFIX, isolated)
}

/// See that the gateway answers
#[utoipa::path(get, path = "/ping", responses((status = 200)))]
async fn ping() {}

fn session_in(path: &str) -> Option<Uuid> {
    path.strip_prefix(PREFIX)?.strip_prefix("/session/")?.split('/').next()?.parse().ok()
}

/// The API as one function from a request to its response.
#[derive(Clone)]
pub struct Handler {
    api: Arc<Api>,
    router: Router,
}

impl Handler {
    pub fn new(api: Arc<Api>) -> Self {
        let (router, document) = routes().split_for_parts();
        let router = router
            .route_layer(from_extractor_with_state::<OnlyDeclaredKeys, _>(DeclaredKeys::of(&document)))
            .merge(proxy::routes())
            .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "NOT_FOUND", "no such route"))
            .method_not_allowed_fallback(async || {
                ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "NOT_FOUND", "no such method on this route")
            });
        Self { router: router.with_state(api.clone()), api }
    }

    /// Whether the request has a token that is good for it.
    pub fn allows<B>(&self, request: &Request<B>) -> bool {
        self.api.tokens.allow(request)
    }

    pub async fn handle(mut self, mut request: Request) -> Response {
        let unread = Unread::of(&mut request);
        let session = session_in(request.uri().path());
        let room = Room::default();
        request.extensions_mut().insert(room.clone());
        let mut response = self.route(request).await;
        drop(room);
        if let Some(ApiError { status, message, .. }) = response.extensions().get()
            && status.is_server_error()
        {
            let session_id = session.map(tracing::field::display);
            tracing::warn!(session_id, status = status.as_u16(), error = message, "request failed");
        }
        unread.settle(&mut response).await;
        self.api.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
        response
    }

    async fn route(&mut self, mut request: Request) -> Response {
        let api = &self.api;
        let path = request.uri().path();
        let in_prefix = path.strip_prefix(PREFIX).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        if !self.allows(&request) {
            auth::unauthorized()
        } else if let Some(execd) = api.execd_url.as_ref().filter(|_| in_prefix.is_none() && path != "/ping")
        {
            api.tokens.respell_for_execd(request.headers_mut());
            Box::pin(forward::forward(execd, request)).await.into_response()
        } else if let Some(why) = api
            .findings
            .lack(Feature::Isolation)
            .filter(|_| in_prefix.is_some_and(|rest| rest.starts_with("/session")))
        {
            ApiError::from(Kind::Unavailable.because(format!("isolation is unavailable: {why}")))
                .into_response()
        } else {
            let Ok(response) = self.router.call(request).await;
            response
        }
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::json::parse_json;
    use super::*;

    pub fn seeded() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(13),
            failure_persistence: None,
            ..ProptestConfig::with_cases(2000)
        }
    }

    /// JSON made of the API's own words, so that much of it gets past the parser.
    fn near_misses() -> impl Strategy<Value = Value> {
        let keys = "isolation|profile|workspace|overlays|path|mode|persist|enabled|retain_seconds|max_size_bytes|own|binds|source|dest|hide|uid|limits|cpus|env_passthrough|keys";
        let text = prop_oneof!["strict|balanced|rw|overlay|allow|\\*", "/?[a./\u{0}]{0,5}"];
        let leaves = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            (0..9).prop_map(Value::from),
            text.prop_map(Value::from)
        ];
        leaves.prop_recursive(3, 12, 3, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::btree_map(keys, inner, 0..3)
                    .prop_map(|fields| fields.into_iter().collect()),
            ]
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_create_body_gives_a_sound_spec_or_a_400(extra in near_misses(), path in "/?[a./]{0,6}") {
            let mut body = json!({"workspace": {"path": path}});
            body.as_object_mut().unwrap().extend(extra.as_object().cloned().unwrap_or_default());
            let defaults = Defaults { upper_max_bytes: 100, limits: Default::default() };
            match parse_json::<SessionSettings>(body.to_string().as_bytes()).and_then(|settings| settings.into_spec(defaults)) {
                Err(error) => prop_assert_eq!(error.status, StatusCode::BAD_REQUEST),
                Ok(spec::Asking { spec, .. }) => {
                    for workspace in spec.workspaces {
                        prop_assert!(workspace.path.is_absolute() && workspace.path.iter().all(|name| name != ".."));
                        prop_assert!((1..=100).contains(&workspace.max_size_bytes));
                    }
                }
            }
        }

        #[test]
        fn any_bytes_are_a_run_or_a_400(bytes in prop::collection::vec(prop_oneof![any::<u8>(), prop::sample::select(&b"{}[]\":,code\\u0"[..])], 0..40)) {
            prop_assert!(parse_json::<run_spec::NewRun>(&bytes).err().is_none_or(|error| error.status == StatusCode::BAD_REQUEST));
        }
    }

    #[test]
    fn a_whole_number_may_have_a_point() {
        assert_eq!(parse_json::<Vec<u64>>(b"[30.0, 1]").unwrap(), [30, 1]);
        assert!(parse_json::<Vec<u64>>(b"[1, 30.5]").unwrap_err().message.starts_with("[1]"));
    }

    #[test]
    fn the_checked_in_document_is_current() {
        assert!(openapi::document() == include_str!("../../../docs/openapi.json"), "run `make openapi`");
    }
}
