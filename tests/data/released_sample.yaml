AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Scheduled jobs that loop over many rows, run by eachturn.

# Lines between "begin sample" and "end sample" belong to the invoicing app. The rest is what every app needs,
# and `eachturn init` takes it from this file.

Parameters:
  OwnerEmail:
    Type: String
    Description: Who is told when a run stops. After the first deploy, confirm the email from SNS to get alarms too.
    AllowedPattern: '[^@\s<>,]+@[^@\s<>,]+'
    ConstraintDescription: must be one address with no display name, such as owner@example.com
  NoticeSender:
    Type: String
    Description: The address that the owner's notices come from. It, or its domain, must be verified in SES.
    AllowedPattern: '[^@\s<>,]+@[^@\s<>,]+'
    ConstraintDescription: must be one address with no display name, such as jobs@example.com
  FunctionTimeout:
    Type: Number
    Description: Seconds that one invocation may last.
    Default: 900
    MinValue: 10
    MaxValue: 900
  MaximumConcurrency:
    Type: Number
    Description: How many queued turns may be taken at once, over all jobs.
    Default: 10
    MinValue: 2
    MaxValue: 1000
  SesSendRate:
    Type: Number
    Description: Recipients a second that a run stays under. The SES sandbox allows 1.
    Default: 14
    MinValue: 1
  TurnsPerDay:
    Type: Number
    Description: Turns that the stack may take in a day before its runs are held. 0 is no limit.
    Default: 0
    MinValue: 0
  # begin sample
  BillingSender:
    Type: String
    Description: The address that customers' emails come from. It, or its domain, must be verified in SES.
    AllowedPattern: '[^@\s<>,]+@[^@\s<>,]+'
    ConstraintDescription: must be one address with no display name, such as billing@example.com
  StripeSecretId:
    Type: String
    Description: The name of the Secrets Manager secret that holds the Stripe key. Only jobs that bill need it to exist.
    Default: invoicing/stripe
    AllowedPattern: '[A-Za-z0-9/_+=.@-]+'
    ConstraintDescription: must be a secret's name, not its ARN
  # end sample

Resources:
  JobsFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: src/
      Handler: eachturn.handler.handle
      Runtime: python3.13
      MemorySize: 1024
      Timeout: !Ref FunctionTimeout
      Role: !GetAtt JobsRole.Arn
      # Each turn queues the next. Without this, Lambda cuts the chain after about 16 turns.
      RecursiveLoop: Allow
      LoggingConfig:
        LogGroup: !Ref JobsLogGroup
      EventInvokeConfig:
        DestinationConfig:
          OnFailure:
            Type: SQS
            Destination: !GetAtt DeadLetterQueue.Arn
      Environment:
        Variables:
          EACHTURN_STACK: !Ref AWS::StackName
          EACHTURN_OWNER_EMAIL: !Ref OwnerEmail
          EACHTURN_NOTICE_SENDER: !Ref NoticeSender
          EACHTURN_RUNS_TABLE: !Ref RunsTable
          EACHTURN_LOG_TABLE: !Ref LogTable
          EACHTURN_QUEUE_URL: !Ref TurnQueue
          EACHTURN_CONFIGURATION_SET: !Ref ConfigurationSet
          EACHTURN_SES_SEND_RATE: !Ref SesSendRate
          EACHTURN_TURNS_PER_DAY: !Ref TurnsPerDay
          # begin sample
          EACHTURN_APP: invoicing
          BILLING_SENDER: !Ref BillingSender
          STRIPE_SECRET_ID: !Ref StripeSecretId
          INVOICES_TABLE: !Ref InvoicesTable
          VENDORS_TABLE: !Ref VendorsTable
          PAYMENTS_TABLE: !Ref PaymentsTable
          ORDERS_TABLE: !Ref OrdersTable
          CHARGES_TABLE: !Ref ChargesTable
          PRODUCTS_TABLE: !Ref ProductsTable
          SUBSCRIPTIONS_TABLE: !Ref SubscriptionsTable
          PRICES_BUCKET: !Ref PricesBucket
          # end sample
      Events:
        Nudges:
          Type: SQS
          Properties:
            Queue: !GetAtt TurnQueue.Arn
            BatchSize: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig:
              MaximumConcurrency: !Ref MaximumConcurrency
        EmailEvents:
          Type: EventBridgeRule
          Properties:
            Pattern:
              source: [aws.ses]
              detail:
                mail:
                  tags:
                    "ses:configuration-set": [!Ref ConfigurationSet]
        Sweep:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: rate(1 minute)
            State: ENABLED
            OmitName: true
            Input: '{"action": "sweep"}'
        # begin sample
        # These ship disabled, so that a first deploy emails and bills nobody.
        RemindOverdue:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: cron(0 9 ? * MON *)
            ScheduleExpressionTimezone: UTC
            State: DISABLED
            OmitName: true
            Input: '{"action": "fire", "job": "remind_overdue", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
        SendRemittances:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: cron(0 17 ? * MON-FRI *)
            ScheduleExpressionTimezone: UTC
            State: DISABLED
            OmitName: true
            Input: '{"action": "fire", "job": "send_remittances", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
        BillOrders:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: cron(0 6 * * ? *)
            ScheduleExpressionTimezone: UTC
            State: DISABLED
            OmitName: true
            Input: '{"action": "fire", "job": "bill_orders", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
        SuspendSubscriptions:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: cron(0 10 * * ? *)
            ScheduleExpressionTimezone: UTC
            State: DISABLED
            OmitName: true
            Input: '{"action": "fire", "job": "suspend_subscriptions", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
        # end sample

  # Written out because the role that SAM would make may read every queue and write every log group in the account.
  JobsRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: eachturn
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Logs
                Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt JobsLogGroup.Arn
              - Sid: Runs
                Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:PutItem, dynamodb:Query]
                Resource:
                  - !GetAtt RunsTable.Arn
                  - !Sub ${RunsTable.Arn}/index/by-due
              - Sid: Log
                Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:Query]
                Resource:
                  - !GetAtt LogTable.Arn
                  - !Sub ${LogTable.Arn}/index/by-run
              - Sid: Nudges
                Effect: Allow
                Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt TurnQueue.Arn
              - Sid: DeadLetters
                Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt DeadLetterQueue.Arn
              # The verified identity may be the address or any domain above it, so the condition does the narrowing.
              - Sid: Notices
                Effect: Allow
                Action: ses:SendEmail
                Resource:
                  - !Sub arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:identity/*
                  - !Sub arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:configuration-set/${ConfigurationSet}
                Condition:
                  StringEquals:
                    ses:FromAddress: !Ref NoticeSender
        # begin sample
        - PolicyName: app
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Tables
                Effect: Allow
                Action:
                  - dynamodb:DescribeTable
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:Query
                  - dynamodb:Scan
                  - dynamodb:PutItem
                  - dynamodb:UpdateItem
                  - dynamodb:DeleteItem
                Resource:
                  - !GetAtt InvoicesTable.Arn
                  - !Sub ${InvoicesTable.Arn}/index/*
                  - !GetAtt VendorsTable.Arn
                  - !Sub ${VendorsTable.Arn}/index/*
                  - !GetAtt PaymentsTable.Arn
                  - !Sub ${PaymentsTable.Arn}/index/*
                  - !GetAtt OrdersTable.Arn
                  - !Sub ${OrdersTable.Arn}/index/*
                  - !GetAtt ChargesTable.Arn
                  - !Sub ${ChargesTable.Arn}/index/*
                  - !GetAtt ProductsTable.Arn
                  - !Sub ${ProductsTable.Arn}/index/*
                  - !GetAtt SubscriptionsTable.Arn
                  - !Sub ${SubscriptionsTable.Arn}/index/*
              - Sid: Prices
                Effect: Allow
                Action: s3:GetObject
                Resource: !Sub ${PricesBucket.Arn}/*
              # SES asks for SendRawEmail on raw MIME, and may on mail with attachments.
              - Sid: Email
                Effect: Allow
                Action: [ses:SendEmail, ses:SendRawEmail]
                Resource:
                  - !Sub arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:identity/*
                  - !Sub arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:configuration-set/${ConfigurationSet}
                Condition:
                  StringEquals:
                    ses:FromAddress: !Ref BillingSender
              # Secrets Manager ends each ARN with six random characters.
              - Sid: Stripe
                Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${StripeSecretId}-??????
        # end sample

  # Named from the stack: a name made from the function's would be a dependency cycle.
  JobsLogGroup:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-jobs
      RetentionInDays: 90

  RunsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      AttributeDefinitions:
        - {AttributeName: job, AttributeType: S}
        - {AttributeName: run, AttributeType: S}
        - {AttributeName: watch, AttributeType: S}
        - {AttributeName: watch_at, AttributeType: S}
      KeySchema: [{AttributeName: job, KeyType: HASH}, {AttributeName: run, KeyType: RANGE}]
      GlobalSecondaryIndexes:
        - IndexName: by-due
          KeySchema: [{AttributeName: watch, KeyType: HASH}, {AttributeName: watch_at, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}

  LogTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      TimeToLiveSpecification: {AttributeName: expires, Enabled: true}
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
        - {AttributeName: list_pk, AttributeType: S}
        - {AttributeName: list_sk, AttributeType: S}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      GlobalSecondaryIndexes:
        - IndexName: by-run
          KeySchema: [{AttributeName: list_pk, KeyType: HASH}, {AttributeName: list_sk, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  TurnQueue:
    Type: AWS::SQS::Queue
    Properties:
      # Lambda requires at least the function's timeout, so this is above the most that FunctionTimeout allows.
      VisibilityTimeout: 960
      SqsManagedSseEnabled: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn
        maxReceiveCount: 5

  DeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true

  ConfigurationSet:
    Type: AWS::SES::ConfigurationSet

  ConfigurationSetEvents:
    Type: AWS::SES::ConfigurationSetEventDestination
    Properties:
      ConfigurationSetName: !Ref ConfigurationSet
      EventDestination:
        Enabled: true
        MatchingEventTypes: [send, reject, bounce, complaint]
        EventBridgeDestination:
          EventBusArn: !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default

  # Alarms go by SNS, so that the owner hears even when SES is what broke.
  AlarmTopic:
    Type: AWS::SNS::Topic
    Properties:
      Subscription:
        - {Protocol: email, Endpoint: !Ref OwnerEmail}

  StoppedRunAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub A run has stopped and waits for you. To find it, run eachturn doctor --stack ${AWS::StackName}
      Namespace: eachturn
      MetricName: RunsStopped
      Dimensions: [{Name: service, Value: eachturn}, {Name: stack, Value: !Ref AWS::StackName}]
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub The function kept failing on an event. Read it in the queue ${DeadLetterQueue.QueueName}, then delete it.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetterQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  # A sweep that does not run writes no metric, so here missing data is the alarm.
  SilentSweepAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub No sweep has finished for ten minutes, so a crashed run would not recover. Read the log group ${JobsLogGroup}
      Namespace: eachturn
      MetricName: Sweeps
      Dimensions: [{Name: service, Value: eachturn}, {Name: stack, Value: !Ref AWS::StackName}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Properties:
      # Dashboards are named across all regions.
      DashboardName: !Sub ${AWS::StackName}-${AWS::Region}
      DashboardBody: !Sub |
        {"widgets": [
          {"type": "alarm", "width": 24, "height": 2, "properties": {"title": "Alarms", "alarms": [
            "${StoppedRunAlarm.Arn}", "${DeadLettersAlarm.Arn}", "${SilentSweepAlarm.Arn}"]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Rows done", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"RowsDone\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Rows failed", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"RowsFailed\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Stops and errors", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            ["eachturn", "RunsStopped", "service", "eachturn", "stack", "${AWS::StackName}"],
            ["eachturn", "NoticesRefused", "service", "eachturn", "stack", "${AWS::StackName}"],
            ["eachturn", "SweepErrors", "service", "eachturn", "stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Turns", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"Turns\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Turns failed", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"TurnsFailed\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Nudges waiting, and dead letters", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
            ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${TurnQueue.QueueName}"],
            ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${DeadLetterQueue.QueueName}"]]}}
        ]}

  # begin sample
  InvoicesTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
        - {AttributeName: status, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}
        - IndexName: by-status
          KeySchema: [{AttributeName: status, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  VendorsTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  PaymentsTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
        - {AttributeName: status, AttributeType: S}
        - {AttributeName: vendor_uid, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}
        - IndexName: by-status
          KeySchema: [{AttributeName: status, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}
        - IndexName: by-vendor
          KeySchema: [{AttributeName: vendor_uid, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  OrdersTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
        - {AttributeName: status, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}
        - IndexName: by-status
          KeySchema: [{AttributeName: status, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  ChargesTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  ProductsTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
        - {AttributeName: sku, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}
        - IndexName: by-sku
          KeySchema: [{AttributeName: sku, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  SubscriptionsTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: uid, AttributeType: S}
        - {AttributeName: kind, AttributeType: S}
        - {AttributeName: created_at, AttributeType: S}
        - {AttributeName: status, AttributeType: S}
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
      GlobalSecondaryIndexes:
        - IndexName: by-created
          KeySchema: [{AttributeName: kind, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}
        - IndexName: by-status
          KeySchema: [{AttributeName: status, KeyType: HASH}, {AttributeName: created_at, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  # Empty it before deleting the stack: CloudFormation cannot delete a bucket that holds files.
  PricesBucket:
    Type: AWS::S3::Bucket
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
  # end sample

Outputs:
  FunctionName: {Value: !Ref JobsFunction}
  RunsTable: {Value: !Ref RunsTable}
  LogTable: {Value: !Ref LogTable}
  TurnQueueUrl: {Value: !Ref TurnQueue}
  DeadLetterQueueUrl: {Value: !Ref DeadLetterQueue}
  AlarmTopic: {Value: !Ref AlarmTopic}
  Dashboard: {Value: !Ref Dashboard}
  # begin sample
  InvoicesTable: {Value: !Ref InvoicesTable}
  VendorsTable: {Value: !Ref VendorsTable}
  PaymentsTable: {Value: !Ref PaymentsTable}
  OrdersTable: {Value: !Ref OrdersTable}
  ChargesTable: {Value: !Ref ChargesTable}
  ProductsTable: {Value: !Ref ProductsTable}
  SubscriptionsTable: {Value: !Ref SubscriptionsTable}
  PricesBucket: {Value: !Ref PricesBucket}
  # end sample
