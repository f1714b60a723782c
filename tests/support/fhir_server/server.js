// Serves Medplum's FHIR R4 router and in-memory repository on a loopback port, which it prints.
// Each request body is validated against the R4 structure definitions and their invariants.
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import * as core from "@medplum/core";
import { readJson } from "@medplum/definitions";
import { FhirRouter, MemoryRepository, makeSimpleRequest } from "@medplum/fhir-router";

core.indexStructureDefinitionBundle(readJson("fhir/r4/profiles-types.json"));
core.indexStructureDefinitionBundle(readJson("fhir/r4/profiles-resources.json"));
core.indexSearchParameterBundle(readJson("fhir/r4/search-parameters.json"));
const router = new FhirRouter();
const repository = new MemoryRepository();

async function handleRequest(request) {
  const content = await text(request);
  const body = content ? JSON.parse(content) : undefined;
  try {
    if (body) core.validateResource(body);
  } catch (error) {
    return [core.normalizeOperationOutcome(error)];
  }
  const fhirRequest = makeSimpleRequest(request.method, request.url.replace(/^\/fhir\/?/, ""), body);
  return router.handleRequest({ ...fhirRequest, config: { transactions: true } }, repository);
}

const server = createServer(async (request, response) => {
  const [outcome, resource] = await handleRequest(request);
  response.writeHead(core.getStatus(outcome), { "Content-Type": "application/fhir+json" });
  response.end(JSON.stringify(resource ?? outcome));
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
