//! The OpenAPI document: what the handlers declare, and what holds for all of them.

use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{
    ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityRequirement, SecurityScheme,
};
use utoipa::openapi::{
    Content, InfoBuilder, KnownFormat, ObjectBuilder, Ref, Required, ResponseBuilder, SchemaFormat, Type,
};
use utoipa::{PartialSchema, ToSchema};

use super::auth::TOKEN_HEADER;
use super::error::ApiError;
use super::routes;

/// The reply to a missing or wrong token.
#[derive(serde::Serialize, ToSchema)]
pub struct Unauthorized {
    pub error: String,
}

/// The document as JSON.
pub fn document() -> String {
    let mut document = routes().into_openapi();
    let description =
        "Isolated shell sessions for AI agents and RL workers. docs/api.md explains what a schema cannot.";
    document.info = InfoBuilder::new()
        .title("isoexec")
        .version(env!("CARGO_PKG_VERSION"))
        .description(Some(description))
        .build();
    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(TOKEN_HEADER))));
    components.add_security_scheme("bearer", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.extend([
        (ApiError::name().into(), ApiError::schema()),
        (Unauthorized::name().into(), Unauthorized::schema()),
    ]);
    document.security = Some(["token", "bearer"].map(|name| SecurityRequirement::new(name, [""; 0])).into());
    for (path, item) in &mut document.paths.paths {
        [&mut item.get, &mut item.post, &mut item.put, &mut item.delete]
            .into_iter()
            .flatten()
            .for_each(|operation| complete(operation, path));
    }
    document.to_pretty_json().expect("the document has string keys") + "\n"
}

/// Adds the ids in the path, and the errors.
fn complete(operation: &mut Operation, path: &str) {
    let uuid = ObjectBuilder::new()
        .schema_type(Type::String)
        .format(Some(SchemaFormat::KnownFormat(KnownFormat::Uuid)))
        .build();
    let ids = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let parameter = |name| {
        ParameterBuilder::new()
            .name(name)
            .parameter_in(ParameterIn::Path)
            .required(Required::True)
            .schema(Some(uuid.clone()))
            .build()
    };
    let parameters: Vec<_> =
        ids.map(parameter).chain(operation.parameters.take().into_iter().flatten()).collect();
    operation.parameters = (!parameters.is_empty()).then_some(parameters);
    operation.tags = None;
    let errors = [
        ("401", Unauthorized::name(), "No valid token"),
        ("4XX", ApiError::name(), "The request is at fault"),
        ("5XX", ApiError::name(), "The daemon cannot serve it"),
    ];
    for (status, schema, description) in errors {
        let response = ResponseBuilder::new()
            .description(description)
            .content("application/json", Content::new(Some(Ref::from_schema_name(schema))));
        operation.responses.responses.insert(status.into(), response.build().into());
    }
}
