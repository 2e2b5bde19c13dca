//! Settles an admitted request's cost from its response.

use http::{HeaderMap, StatusCode};

use super::admission::Admission;
use super::claims::Levels;
use super::grpc;
use super::settings::Settings;
use super::unsettled::Registration;
use crate::striped_arc::StripedArc;
use crate::units::Tokens;

/// If it is dropped before it has seen a final status, it applies `cost_without_response`.
pub(super) struct Settlement {
    settings: StripedArc<Settings>,
    levels: StripedArc<Levels>,
    admission: Admission,
    /// The headers of a gRPC response whose status will be in its trailers.
    grpc_headers: HeaderMap,
    has_final_status: bool,
    _registration: Option<Registration>,
}

impl Settlement {
    pub fn new(
        settings: &StripedArc<Settings>,
        levels: &StripedArc<Levels>,
        admission: Admission,
        registration: Option<Registration>,
    ) -> Box<Self> {
        Box::new(Self {
            settings: settings.clone(),
            levels: levels.clone(),
            admission,
            grpc_headers: HeaderMap::new(),
            has_final_status: false,
            _registration: registration,
        })
    }

    /// Returns itself if the final status is still to come, in the trailers.
    pub fn handle_head(
        mut self: Box<Self>,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Option<Box<Self>> {
        match grpc::find_http_status(headers) {
            None if status == StatusCode::OK && grpc::has_status_in_trailers(headers) => {
                self.grpc_headers = headers.clone();
                return Some(self);
            }
            grpc_status => self.settle(grpc_status.unwrap_or(status), headers),
        }
        None
    }

    pub fn handle_trailers(mut self: Box<Self>, trailers: &HeaderMap) {
        if let Some(status) = grpc::find_http_status(trailers) {
            let mut fields = std::mem::take(&mut self.grpc_headers);
            fields.extend(trailers.clone());
            self.settle(status, &fields);
        }
    }

    fn settle(&mut self, status: StatusCode, fields: &HeaderMap) {
        self.has_final_status = true;
        if let Some(response_cost) = &self.settings.response_cost {
            self.admission.settle(&self.levels, Tokens((response_cost.compute)(status, fields)));
        }
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        if let Some(cost) = self.settings.cost_without_response.filter(|_| !self.has_final_status) {
            self.admission.settle(&self.levels, cost);
        }
    }
}
