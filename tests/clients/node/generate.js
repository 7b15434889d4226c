// Streams a generation, with nothing but the .proto files: node generate.js PROTOS ADDRESS REQUEST_JSON
// Prints each response as a line of JSON, and then the status. Anything typed cancels the call.
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [protos, address, request] = process.argv.slice(2);
const definition = loader.loadSync("shoal/v1/inference.proto", { includeDirs: [protos], enums: String });
const { InferenceService } = grpc.loadPackageDefinition(definition).shoal.v1;
const client = new InferenceService(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });

const call = client.Generate(JSON.parse(request));
call.on("data", (response) => console.log(JSON.stringify(response)));
call.on("error", (error) => console.error(error.details));
call.on("status", ({ code }) => console.log(JSON.stringify({ status: grpc.status[code] })));
process.stdin.on("data", () => call.cancel());
