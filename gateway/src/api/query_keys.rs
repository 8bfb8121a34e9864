//! Refusing query keys that a route does not take.
//!
//! A misspelt key would otherwise count as absent, and `commit?workspce=B` would commit another workspace. The keys
//! come from the routes' OpenAPI declarations, so the check and the document cannot disagree.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, MatchedPath};
use axum::http::Method;
use axum::http::request::Parts;
use utoipa::openapi::OpenApi;
use utoipa::openapi::path::{Operation, ParameterIn};

use super::error::{ApiError, Result, invalid};
use super::wire::Query;

/// The query keys of each route, by its path and method.
#[derive(Clone)]
pub struct DeclaredKeys(Arc<HashMap<String, HashMap<Method, Vec<String>>>>);

impl DeclaredKeys {
    pub fn of(document: &OpenApi) -> Self {
        let routes = document.paths.paths.iter().map(|(path, item)| {
            let operations = [
                (Method::GET, &item.get),
                (Method::HEAD, &item.get),
                (Method::POST, &item.post),
                (Method::PUT, &item.put),
                (Method::PATCH, &item.patch),
                (Method::DELETE, &item.delete),
            ];
            let methods = operations
                .into_iter()
                .filter_map(|(method, operation)| Some((method, query_keys(operation.as_ref()?))));
            (path.clone(), methods.collect())
        });
        Self(Arc::new(routes.collect()))
    }

    /// `None` for a method that the route lacks, which the router refuses itself.
    fn for_request(&self, parts: &Parts) -> Option<&Vec<String>> {
        self.0.get(parts.extensions.get::<MatchedPath>()?.as_str())?.get(&parts.method)
    }
}

fn query_keys(operation: &Operation) -> Vec<String> {
    let parameters = operation.parameters.iter().flatten();
    let in_query = parameters.filter(|parameter| parameter.parameter_in == ParameterIn::Query);
    in_query.map(|parameter| parameter.name.clone()).collect()
}

/// An extractor that fails if the query has a key that its route does not declare.
pub struct OnlyDeclaredKeys;

impl FromRequestParts<DeclaredKeys> for OnlyDeclaredKeys {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, declared: &DeclaredKeys) -> Result<Self> {
        let Some(known) = declared.for_request(parts) else { return Ok(Self) };
        let query = Query::of(&parts.uri);
        let Some(unknown) = query.keys().find(|key| known.iter().all(|name| name != key)) else {
            return Ok(Self);
        };
        let taken = if known.is_empty() { "none".into() } else { known.join(", ") };
        Err(invalid("query", format_args!("unknown key `{unknown}`; this route takes {taken}")))
    }
}
